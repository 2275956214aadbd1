#pragma once

#include <filesystem>
#include <map>

#include <absl/status/statusor.h>

#include "lockstep/v1/job.pb.h"

namespace lockstep::daemon {

// Owns a temporary folder with a copy of a job's code. The destructor removes the folder, unless
// the job has written results into it. A CodeCopy is not thread-safe.
class CodeCopy {
 public:
  static absl::StatusOr<CodeCopy> Write(const v1::Code& code);

  CodeCopy(CodeCopy&& other) noexcept;
  CodeCopy& operator=(CodeCopy&&) = delete;
  ~CodeCopy();

  const std::filesystem::path& path() const { return path_; }
  // Returns whether a file has been added or changed, other than Python's caches.
  bool HasResults() const;

 private:
  CodeCopy() = default;

  std::filesystem::path path_;
  // This is the modification time that Write() gave each file.
  std::map<std::filesystem::path, std::filesystem::file_time_type> written_;
};

}  // namespace lockstep::daemon
