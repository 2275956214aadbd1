#include "worker/builtin/array.h"

#include <algorithm>
#include <array>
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
#include "checkpoint/storage.h"
#include "common/base/hash.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/os/files.h"
#include "worker/builtin/zip.h"

namespace lockstep::builtin {
namespace {

using std::string_view_literals::operator""sv;

constexpr std::string_view kGzipMagic = "\x1f\x8b";
constexpr std::string_view kNpyMagic = "\x93NUMPY";

// These files would pass for text, and a gpt would learn their encoding.
struct ForeignFormat {
  std::string_view magic;
  std::string_view complaint;
};
constexpr auto kForeignFormats = std::to_array<ForeignFormat>({
    {"\x28\xb5\x2f\xfd", "is compressed with zstd; unpack it"},
    {"\xfd\x37zXZ\0"sv, "is compressed with xz; unpack it"},
    {"BZh91AY&SY", "is compressed with bzip2; unpack it"},
    {"PAR1\x15", "is a Parquet file; convert it with numpy.save, or to plain text"},
    {"ARROW1\0"sv, "is an Arrow file; convert it with numpy.save, or to plain text"},
    {"\x89HDF\r\n", "is an HDF5 file; convert it with numpy.save"},
    {"\x80\x04\x95", "is a pickle; convert it with numpy.save"},
    {"\x80\x05\x95", "is a pickle; convert it with numpy.save"},
    {"version https://git-lfs.github.com/", "is a Git LFS pointer; run 'git lfs pull'"},
});

// What a file's header says about its array.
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

enum class Framing : uint8_t { kGzip, kNone };

// Decompresses `input`. It also takes several gzip streams in a row, as parallel compressors write
// them.
absl::StatusOr<std::string> Inflate(std::string_view input, Framing framing) {
  constexpr size_t kStep = 1U << 20U;
  z_stream stream{};
  if (inflateInit2(&stream, framing == Framing::kGzip ? MAX_WBITS + 16 : -MAX_WBITS) != Z_OK) {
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
      return BadInput("is a damaged ", framing == Framing::kGzip ? "gzip file" : "ZIP archive",
                      "; copy or download it again");
    }
  }
}

// Returns the array called `name` in a .npz file, or its only one if `name` is empty.
absl::StatusOr<Contents> ExtractArray(const Contents& file, const std::filesystem::path& path,
                                      std::string_view name) {
  ASSIGN_OR_RETURN(std::vector<ZipMember> members, ListZip(file.bytes));
  const bool from_torch = std::ranges::any_of(
      members, [](const ZipMember& member) { return member.name.ends_with("/data.pkl"); });
  if (from_torch) return BadInput("was written by torch.save; convert it with numpy.save");
  std::erase_if(members, [](const ZipMember& member) { return !member.name.ends_with(".npy"); });
  if (members.empty()) return BadInput("is a ZIP archive without NumPy arrays; unpack it");
  std::vector<std::string> names;
  names.reserve(members.size());
  for (const ZipMember& member : members)
    names.push_back(Printable(absl::StripSuffix(member.name, ".npy")));
  const auto found = name.empty() && names.size() == 1
                         ? names.begin()
                         : std::ranges::find(names, absl::StripSuffix(name, ".npy"));
  if (found == names.end()) {
    return BadInput("holds the arrays ", absl::StrJoin(names, ", "), "; name one of them, as in ",
                    (path.filename() / names[0]).string());
  }
  const ZipMember& member = members[found - names.begin()];
  Contents array{member.stored, file.owner};
  if (member.deflated) {
    ASSIGN_OR_RETURN(std::string bytes, Inflate(member.stored, Framing::kNone));
    array = Own(std::move(bytes));
  }
  if (crc32_z(0, reinterpret_cast<const Bytef*>(array.bytes.data()), array.bytes.size()) !=
      member.crc32) {
    return BadInput("fails its checksum; copy or download it again");
  }
  return array;
}

absl::StatusOr<Contents> Unpack(Contents file, const std::filesystem::path& path,
                                std::string_view array_name) {
  if (file.bytes.starts_with(kGzipMagic)) {
    ASSIGN_OR_RETURN(std::string bytes, Inflate(file.bytes, Framing::kGzip));
    file = Own(std::move(bytes));
  }
  if (IsZip(file.bytes)) return ExtractArray(file, path, array_name);
  if (!array_name.empty()) return BadInput("is neither a folder nor a .npz file; correct the path");
  for (const ForeignFormat& format : kForeignFormats) {
    if (file.bytes.starts_with(format.magic)) return BadInput(format.complaint);
  }
  return file;
}

uint64_t Unsigned(std::string_view bytes, bool big_endian) {
  uint64_t value = 0;
  for (size_t i = 0; i < bytes.size(); ++i) {
    value = value << 8U | static_cast<uint8_t>(bytes[big_endian ? i : bytes.size() - 1 - i]);
  }
  return value;
}

// An IDX header has two zero bytes, a type, the number of dimensions, and four bytes for each
// dimension.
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

// Returns the text of the value for `key`, up to any character of `end`. A .npy header is a Python
// dict.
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

  // The type reads like '<f4, which is a quote, the byte order, the kind and the width.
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
  ASSIGN_OR_RETURN(Header header, IsNpy(file) ? ParseNpy(file.bytes) : ParseIdx(file.bytes));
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
  const bool aligned = reinterpret_cast<uintptr_t>(file.bytes.data()) % width == 0;
  if (width > 1 && (header.big_endian || !aligned)) {
    std::string copy(file.bytes);
    for (auto number = copy.begin(); header.big_endian && number != copy.end(); number += width) {
      std::reverse(number, number + width);
    }
    file = Own(std::move(copy));
  }
  array.data = std::move(file);
  return std::move(array);
}

absl::Status WithPath(const std::filesystem::path& path, const absl::Status& status) {
  return {status.code(), absl::StrCat(path.string(), " ", status.message())};
}

}  // namespace

std::string Contents::Fingerprint() const {
  // A file of up to 256 MiB is read whole. Of a larger one, that much is read in evenly spaced
  // blocks.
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
  std::error_code ignored;
  const bool in_archive = std::filesystem::is_regular_file(path.parent_path(), ignored);
  const std::filesystem::path file = in_archive ? path.parent_path() : path;
  absl::StatusOr<MappedFile> mapped = MappedFile::Open(file);
  if (!mapped.ok()) {
    if (absl::Status error = checkpoint::MarkIfTransient(mapped.status());
        absl::IsUnavailable(error))
      return error;
    return absl::Status(mapped.status().code(),
                        absl::StrCat(mapped.status().message(), "; correct the path"));
  }
  const auto owner = std::make_shared<const MappedFile>(*std::move(mapped));
  absl::StatusOr<Contents> contents =
      Unpack({owner->bytes(), owner}, file, in_archive ? path.filename().string() : "");
  if (!contents.ok()) return WithPath(file, contents.status());
  return contents;
}

bool IsNpy(const Contents& contents) { return contents.bytes.starts_with(kNpyMagic); }

absl::StatusOr<Array> ToArray(Contents contents, const std::filesystem::path& path) {
  absl::StatusOr<Array> array = ParseArray(std::move(contents));
  if (!array.ok()) return WithPath(path, array.status());
  return array;
}

absl::StatusOr<Array> ReadArray(const std::filesystem::path& path) {
  ASSIGN_OR_RETURN(Contents contents, ReadContents(path));
  return ToArray(std::move(contents), path);
}

}  // namespace lockstep::builtin
