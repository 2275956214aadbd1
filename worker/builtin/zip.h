#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

// Lists a ZIP archive, as a .npz file is one. Errors continue a sentence that names the file.
namespace lockstep::builtin {

struct ZipMember {
  std::string name;
  bool deflated = false;
  uint32_t crc32 = 0;
  // Its bytes as the archive has them.
  std::string_view stored;
};

bool IsZip(std::string_view file);
absl::StatusOr<std::vector<ZipMember>> ListZip(std::string_view file);

}  // namespace lockstep::builtin
