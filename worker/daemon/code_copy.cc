#include "worker/daemon/code_copy.h"

#include <sys/stat.h>
#include <unistd.h>

#include <chrono>
#include <cstdlib>
#include <fstream>
#include <utility>

#include "common/base/status.h"
#include "common/job/code.h"
#include "common/os/files.h"

namespace lockstep::daemon {

namespace fs = std::filesystem;

absl::StatusOr<CodeCopy> CodeCopy::Write(const v1::Code& code) {
  RETURN_IF_ERROR(CheckCode(code));
  CodeCopy copy;
  ASSIGN_OR_RETURN(copy.path_, MakeTemporaryFolder("lockstep-code-"));
  for (const v1::CodeEntry& entry : code.entries()) {
    const fs::path path = copy.path_ / entry.path();
    if (entry.has_target()) {
      if (symlink(entry.target().c_str(), path.c_str()) != 0) return FileError("create", path);
    } else if (entry.has_contents()) {
      // WriteFile() would sync each of thousands of files, which the coordinator can send again.
      std::ofstream file(path, std::ios::binary);
      file << entry.contents();
      file.close();
      const bool done = file.good() && chmod(path.c_str(), entry.executable() ? 0755 : 0644) == 0;
      const absl::Status status = done ? absl::OkStatus() : FileError("write", path);
      // File times are coarse, so the file is backdated to make even an immediate change show.
      std::error_code ignored;
      fs::last_write_time(path, fs::file_time_type::clock::now() - std::chrono::seconds(2),
                          ignored);
      copy.written_[path] = fs::last_write_time(path, ignored);
      RETURN_IF_ERROR(status);
    } else if (mkdir(path.c_str(), 0755) != 0) {
      return FileError("create", path);
    }
  }
  return copy;
}

CodeCopy::CodeCopy(CodeCopy&& other) noexcept
    : path_(std::exchange(other.path_, {})), written_(std::move(other.written_)) {}

CodeCopy::~CodeCopy() {
  std::error_code ignored;
  if (!path_.empty() && !HasResults()) fs::remove_all(path_, ignored);
}

bool CodeCopy::HasResults() const {
  std::error_code error;
  for (fs::recursive_directory_iterator entry(path_, error), end; !error && entry != end;
       entry.increment(error)) {
    if (entry->path().filename() == "__pycache__") entry.disable_recursion_pending();
    if (!fs::is_regular_file(entry->symlink_status(error))) continue;
    const auto written = written_.find(entry->path());
    if (written == written_.end() || written->second != entry->last_write_time(error)) return true;
  }
  return static_cast<bool>(error);
}

}  // namespace lockstep::daemon
