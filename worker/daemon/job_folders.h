#pragma once

#include <filesystem>
#include <future>
#include <map>
#include <optional>
#include <string>

#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "worker/daemon/code_copy.h"
#include "worker/daemon/coordinator_connection.h"

namespace lockstep::daemon {

// Each job's temporary folders on this node. They go some time after its last trainer here.
class JobFolders {
 public:
  // `uplink` must outlive the folders.
  JobFolders(CoordinatorConnection& uplink, TlsFiles tls) : uplink_(uplink), tls_(std::move(tls)) {}
  JobFolders(const JobFolders&) = delete;
  JobFolders& operator=(const JobFolders&) = delete;
  ~JobFolders();

  // Says that the job is still here.
  void Keep(const std::string& job, absl::Time now) { jobs_[job].last_used = now; }
  void RemoveUnused(absl::Time now);

  absl::StatusOr<std::filesystem::path> Scratch(const std::string& job);
  absl::StatusOr<std::filesystem::path> CredentialsFolder(const std::string& job,
                                                          const std::string& token);
  // Null while the code is on its way.
  absl::StatusOr<const CodeCopy*> Code(const std::string& job);

 private:
  struct Folders {
    std::optional<absl::Time> last_used;
    std::filesystem::path scratch;
    std::filesystem::path credentials;
    std::future<absl::StatusOr<CodeCopy>> coming;
    std::optional<CodeCopy> code;
  };

  CoordinatorConnection& uplink_;
  const TlsFiles tls_;
  std::map<std::string, Folders> jobs_;
};

}  // namespace lockstep::daemon
