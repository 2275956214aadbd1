#pragma once

#include <filesystem>
#include <future>
#include <map>
#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "worker/daemon/code_copy.h"
#include "worker/daemon/uplink.h"

namespace lockstep::daemon {

// Each job's temporary folders on this node. They go some time after its last trainer here.
class JobFolders {
 public:
  // `uplink` must outlive the folders.
  explicit JobFolders(Uplink& uplink) : uplink_(uplink) {}
  JobFolders(const JobFolders&) = delete;
  JobFolders& operator=(const JobFolders&) = delete;
  ~JobFolders();

  // Says that the job is still here.
  void Keep(const std::string& job, absl::Time now) { jobs_[job].last_used = now; }
  void RemoveUnused(absl::Time now);

  absl::StatusOr<std::filesystem::path> Scratch(const std::string& job);
  // Null while the code is on its way.
  absl::StatusOr<const CodeCopy*> Code(const std::string& job);

 private:
  struct Folders {
    std::optional<absl::Time> last_used;
    std::filesystem::path scratch;
    std::future<absl::StatusOr<CodeCopy>> coming;
    std::optional<CodeCopy> code;
  };

  Uplink& uplink_;
  std::map<std::string, Folders> jobs_;
};

}  // namespace lockstep::daemon
