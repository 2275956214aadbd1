#pragma once

#include <filesystem>
#include <map>

#include <absl/status/statusor.h>

#include "lockstep/v1/job.pb.h"

namespace lockstep::daemon {

// A job's code, written out in a temporary folder. That goes with this object, unless the job has
// put something there.
class CodeCopy {
 public:
  static absl::StatusOr<CodeCopy> Write(const v1::Code& code);

  CodeCopy(CodeCopy&& other) noexcept;
  CodeCopy& operator=(CodeCopy&&) = delete;
  ~CodeCopy();

  const std::filesystem::path& path() const { return path_; }
  // Whether a file has been added or changed, other than Python's caches.
  bool HasResults() const;

 private:
  CodeCopy() = default;

  std::filesystem::path path_;
  std::map<std::filesystem::path, std::filesystem::file_time_type> written_;
};

}  // namespace lockstep::daemon
