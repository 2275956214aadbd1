#include "worker/builtin/zip.h"

#include <cstring>

#include "common/base/status.h"

namespace lockstep::builtin {
namespace {

// The offsets below are those of PKWARE's APPNOTE, section 4.3.
constexpr std::string_view kLocalHeader = "PK\x03\x04";
constexpr std::string_view kDirectoryEntry = "PK\x01\x02";
constexpr std::string_view kDirectoryEnd = "PK\x05\x06";
constexpr std::string_view kZip64Locator = "PK\x06\x07";
constexpr uint64_t kInZip64 = 0xFFFFFFFF;
constexpr uint64_t kDeflate = 8;

// Reads from the archive, and remembers whether anything was out of its bounds.
class ZipReader {
 public:
  explicit ZipReader(std::string_view file) : file_(file) {}

  std::string_view Bytes(uint64_t offset, uint64_t size) {
    if (offset <= file_.size() && size <= file_.size() - offset) return file_.substr(offset, size);
    ok_ = false;
    return {};
  }
  uint64_t Number(uint64_t offset, size_t width) {
    uint64_t value = 0;
    if (const std::string_view bytes = Bytes(offset, width); ok_)
      std::memcpy(&value, bytes.data(), bytes.size());
    return value;
  }
  void Expect(uint64_t offset, std::string_view signature) {
    if (Bytes(offset, signature.size()) != signature) ok_ = false;
  }
  bool ok() const { return ok_; }

 private:
  std::string_view file_;
  bool ok_ = true;
};

// Returns where the numbers of the ZIP64 field lie among the extra fields from `offset` to `end`.
uint64_t FindZip64Field(ZipReader& zip, uint64_t offset, uint64_t end) {
  while (zip.ok() && offset < end && zip.Number(offset, 2) != 1)
    offset += 4 + zip.Number(offset + 2, 2);
  return offset + 4;
}

}  // namespace

bool IsZip(std::string_view file) {
  return file.starts_with(kLocalHeader) || file.starts_with(kDirectoryEnd);
}

absl::StatusOr<std::vector<ZipMember>> ListZip(std::string_view file) {
  const size_t end = file.rfind(kDirectoryEnd);
  if (end == std::string_view::npos) return BadInput("is cut short; copy or download it again");
  ZipReader zip(file);
  uint64_t count = zip.Number(end + 10, 2);
  uint64_t entry = zip.Number(end + 16, 4);
  if (end >= 20 && zip.Bytes(end - 20, 4) == kZip64Locator) {
    const uint64_t record = zip.Number(end - 12, 8);
    count = zip.Number(record + 32, 8);
    entry = zip.Number(record + 48, 8);
  }
  std::vector<ZipMember> members;
  while (zip.ok() && members.size() < count) {
    zip.Expect(entry, kDirectoryEntry);
    const bool encrypted = zip.Number(entry + 8, 2) % 2 == 1;
    const uint64_t method = zip.Number(entry + 10, 2);
    if (zip.ok() && (encrypted || (method != 0 && method != kDeflate))) {
      return BadInput("is encrypted, or compressed as NumPy does not; unpack it");
    }
    const std::string_view name = zip.Bytes(entry + 46, zip.Number(entry + 28, 2));
    const uint64_t extra = entry + 46 + name.size();
    const uint64_t comment = extra + zip.Number(entry + 30, 2);
    // A number that needs more than 32 bits is in the ZIP64 field, which has them in this order.
    uint64_t plain_size = zip.Number(entry + 24, 4);
    uint64_t stored_size = zip.Number(entry + 20, 4);
    uint64_t header = zip.Number(entry + 42, 4);
    uint64_t wide = FindZip64Field(zip, extra, comment);
    for (uint64_t* number : {&plain_size, &stored_size, &header}) {
      if (*number != kInZip64) continue;
      *number = zip.Number(wide, 8);
      wide += 8;
    }
    zip.Expect(header, kLocalHeader);
    const uint64_t data = header + 30 + zip.Number(header + 26, 2) + zip.Number(header + 28, 2);
    members.push_back({.name = std::string(name),
                       .deflated = method == kDeflate,
                       .crc32 = static_cast<uint32_t>(zip.Number(entry + 16, 4)),
                       .stored = zip.Bytes(data, stored_size)});
    entry = comment + zip.Number(entry + 32, 2);
  }
  if (!zip.ok()) return BadInput("is a damaged ZIP archive; copy or download it again");
  return members;
}

}  // namespace lockstep::builtin
