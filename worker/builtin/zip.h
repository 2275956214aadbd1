#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

// Lists a ZIP archive, which is what a .npz file is. An error's message continues a sentence that
// begins with the file's name.
namespace lockstep::builtin {

struct ZipMember {
  std::string name;
  bool deflated = false;
  uint32_t crc32 = 0;
  // The member's bytes as the archive stores them, which may be compressed.
  std::string_view stored;
};

bool IsZip(std::string_view file);
absl::StatusOr<std::vector<ZipMember>> ListZip(std::string_view file);

}  // namespace lockstep::builtin
