#include "worker/trainer/array.h"

#include <algorithm>
#include <map>
#include <utility>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <zlib.h>

#include "checkpoint/safetensors.h"
#include "common/files.h"
#include "common/hash.h"
#include "common/status.h"

namespace lockstep::trainer {
namespace {

constexpr std::string_view kGzipMagic = "\x1f\x8b";
constexpr std::string_view kNpyMagic = "\x93NUMPY";

// What a file says of its array.
struct Header {
  Array array;
  bool big_endian = false;
  size_t size = 0;
};

absl::Status CutShort() { return BadInput("is cut short; copy or download it again"); }

Contents Own(std::string bytes) {
  const auto owner = std::make_shared<const std::string>(std::move(bytes));
  return {*owner, owner};
}

// Also takes several gzip streams in a row, as parallel compressors write them.
absl::StatusOr<std::string> Gunzip(std::string_view input) {
  constexpr size_t kStep = 1U << 20U;
  z_stream stream{};
  if (inflateInit2(&stream, MAX_WBITS + 16) != Z_OK) {
    return absl::ResourceExhaustedError("cannot be decompressed");
  }
  const absl::Cleanup end = [&] { inflateEnd(&stream); };
  std::string output;
  while (true) {
    const size_t offered = std::min(input.size(), kStep);
    stream.next_in = reinterpret_cast<Bytef*>(const_cast<char*>(input.data()));
    stream.avail_in = offered;
    output.resize(output.size() + kStep);
    stream.next_out = reinterpret_cast<Bytef*>(&output[output.size() - kStep]);
    stream.avail_out = kStep;
    const int result = inflate(&stream, Z_NO_FLUSH);
    input.remove_prefix(offered - stream.avail_in);
    output.resize(output.size() - stream.avail_out);
    if (result == Z_STREAM_END) {
      if (!input.starts_with(kGzipMagic)) return output;
      inflateReset(&stream);
    } else if (result == Z_BUF_ERROR) {
      return CutShort();
    } else if (result != Z_OK) {
      return BadInput("is a damaged gzip file; copy or download it again");
    }
  }
}

uint64_t Unsigned(std::string_view bytes, bool big_endian) {
  uint64_t value = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    value = value << 8U | static_cast<uint8_t>(bytes[big_endian ? i : bytes.size() - 1 - i]);
  }
  return value;
}

// Two zero bytes, a type, the number of dimensions, and four bytes for each of them.
absl::StatusOr<Header> ParseIdx(std::string_view file) {
  static const auto& types = *new std::map<char, std::string>{
      {0x08, "U8"}, {0x09, "I8"}, {0x0B, "I16"}, {0x0C, "I32"}, {0x0D, "F32"}, {0x0E, "F64"}};
  if (file.size() < 4 || file[0] != 0 || file[1] != 0 || !types.contains(file[2])) {
    return BadInput("is neither an IDX nor a .npy file; convert it with numpy.save");
  }
  Header header{.array = {.dtype = types.at(file[2])}, .big_endian = true, .size = 4};
  for (int left = static_cast<uint8_t>(file[3]); left > 0; --left, header.size += 4) {
    if (file.size() < header.size + 4) return CutShort();
    header.array.shape.push_back(static_cast<int64_t>(Unsigned(file.substr(header.size, 4), true)));
  }
  return header;
}

// The text of a value in a .npy header, which is a Python dict, from its start up to `end`.
std::string_view NpyValue(std::string_view dict, std::string_view key, std::string_view end) {
  const size_t colon = dict.find(':', dict.find(key));
  if (colon == std::string_view::npos) return {};
  const std::string_view value = absl::StripLeadingAsciiWhitespace(dict.substr(colon + 1));
  return value.substr(0, value.find_first_of(end, 1));
}

absl::StatusOr<Header> ParseNpy(std::string_view file) {
  if (file.size() < 12) return CutShort();
  const size_t length_bytes = file[6] == 1 ? 2 : 4;
  const size_t length = Unsigned(file.substr(8, length_bytes), false);
  Header header{.size = 8 + length_bytes + length};
  if (file.size() < header.size) return CutShort();
  const std::string_view dict = file.substr(8 + length_bytes, length);

  // Such as '<f4: a quote, the byte order, the kind and the width.
  const std::string_view type = NpyValue(dict, "descr", "'\"");
  int width = 0;
  if (type.size() > 3 && absl::SimpleAtoi(type.substr(3), &width) && width > 0 && width <= 8) {
    header.big_endian = type[1] == '>';
    header.array.dtype =
        type[2] == 'b' ? "BOOL" : absl::StrCat(absl::AsciiStrToUpper(type.substr(2, 1)), 8 * width);
  }
  if (!checkpoint::ByteSize(header.array.dtype, {}).ok() || type[2] == 'c' || type[2] == 'U') {
    return BadInput("does not hold plain numbers; save it as integers or floats");
  }
  header.array.column_major = NpyValue(dict, "fortran_order", ",}").starts_with("True");
  std::string_view shape = NpyValue(dict, "shape", ")");
  if (!absl::ConsumePrefix(&shape, "(")) return BadInput("has a damaged header");
  for (const std::string_view extent : absl::StrSplit(shape, ',', absl::SkipWhitespace())) {
    // Python 2 wrote long integers with an L.
    if (!absl::SimpleAtoi(absl::StripSuffix(extent, "L"), &header.array.shape.emplace_back())) {
      return BadInput("has a damaged header");
    }
  }
  return header;
}

absl::StatusOr<Array> ParseArray(Contents file) {
  if (file.bytes.empty()) return BadInput("is empty; copy or download it again");
  ASSIGN_OR_RETURN(Header header,
                   file.bytes.starts_with(kNpyMagic) ? ParseNpy(file.bytes) : ParseIdx(file.bytes));
  Array& array = header.array;
  const absl::StatusOr<uint64_t> size = checkpoint::ByteSize(array.dtype, array.shape);
  if (!size.ok()) return BadInput("has a damaged header");
  if (array.shape.empty() || *size == 0) return BadInput("holds no samples");
  file.bytes.remove_prefix(header.size);
  if (file.bytes.size() != *size) {
    return BadInput(file.bytes.size() < *size ? "is cut short" : "is too long", ": the shape ",
                    absl::StrJoin(array.shape, "x"), " takes ", *size, " bytes, but it has ",
                    file.bytes.size(), "; copy or download it again");
  }

  const auto width = static_cast<ptrdiff_t>(*checkpoint::ByteSize(array.dtype, {}));
  if (width > 1 && (header.big_endian || header.size % width != 0)) {
    std::string copy(file.bytes);
    for (auto number = copy.begin(); header.big_endian && number != copy.end(); number += width) {
      std::reverse(number, number + width);
    }
    file = Own(std::move(copy));
  }
  array.data = std::move(file);
  return std::move(array);
}

absl::Status Blame(const std::filesystem::path& path, const absl::Status& status) {
  return {status.code(), absl::StrCat(path.string(), " ", status.message())};
}

}  // namespace

std::string Contents::Fingerprint() const {
  // Up to 256 MiB are read whole; of more, that much in evenly spaced blocks.
  constexpr size_t kBlock = 1U << 20U;
  constexpr size_t kBlocks = 256;
  Hasher hasher;
  const size_t stride = std::max(kBlock, bytes.size() / kBlocks);
  for (size_t offset = 0; offset < bytes.size(); offset += stride) {
    hasher.Add(bytes.substr(offset, kBlock));
  }
  return hasher.Add(absl::StrCat(bytes.size())).Hex().substr(0, 12);
}

absl::StatusOr<Contents> ReadContents(const std::filesystem::path& path) {
  absl::StatusOr<MappedFile> file = MappedFile::Open(path);
  if (!file.ok()) {
    return absl::Status(file.status().code(),
                        absl::StrCat(file.status().message(), "; correct the path"));
  }
  if (!file->bytes().starts_with(kGzipMagic)) {
    const auto owner = std::make_shared<const MappedFile>(*std::move(file));
    return Contents{owner->bytes(), owner};
  }
  absl::StatusOr<std::string> bytes = Gunzip(file->bytes());
  if (!bytes.ok()) return Blame(path, bytes.status());
  return Own(*std::move(bytes));
}

absl::StatusOr<Array> ReadArray(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(Contents contents, ReadContents(path));
  absl::StatusOr<Array> array = ParseArray(std::move(contents));
  if (!array.ok()) return Blame(path, array.status());
  return array;
}

}  // namespace lockstep::trainer
