#include "common/job/code.h"

#include <map>
#include <string_view>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/os/files.h"

namespace lockstep {

absl::Status CheckCode(const v1::Code& code) {
  size_t bytes = 0;
  std::map<std::string_view, bool> is_folder{{"", true}};
  for (const v1::CodeEntry& entry : code.entries()) {
    bytes += SizeOf(entry);
    const std::string_view path = entry.path();
    const size_t slash = path.rfind('/');
    if (!IsInnerPath(path) ||
        !is_folder[path.substr(0, slash == std::string_view::npos ? 0 : slash)] ||
        !is_folder.emplace(path, entry.kind_case() == v1::CodeEntry::KIND_NOT_SET).second) {
      return BadInput("the code's entry '", ValidUtf8(path),
                      "' is repeated, or lies in none of its folders");
    }
  }
  if (bytes > kMaxCodeBytes || code.entries_size() > kMaxCodeEntries) {
    return BadInput("a job's code can have at most ", kMaxCodeBytes >> 20, " MiB and ",
                    kMaxCodeEntries, " entries");
  }
  return absl::OkStatus();
}

}  // namespace lockstep
