#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>
#include <absl/time/time.h>

#include "lockstep/v1/worker_service.pb.h"
#include "worker/daemon/template_process.h"

namespace lockstep::daemon {

// Starts the jobs' processes: those of a Python script as forks of one template for each job, and
// any other anew. Even the first start is a fork, so a restart meets nothing that is new. Use it
// from the worker's main thread.
class WarmStarter {
 public:
  // Keeps the job's template, and starts it if there is none.
  void Prepare(const v1::Assignment& assignment, const ProcessOptions& options, absl::Time now);
  // Has the job's processes start anew.
  void DoWithout(const std::string& job, absl::Time now) { jobs_[job].last_used = now; }
  // Keeps the job's template. Returns false if the job needs Prepare() first.
  bool MarkUsed(const std::string& job, absl::Time now);

  // Returns nothing while the template is not ready. If a script starts cold although it was meant
  // not to, `explain` is called with the reason.
  absl::StatusOr<std::optional<Process>> Start(const v1::Assignment& assignment,
                                               ProcessOptions options, absl::Time now,
                                               absl::FunctionRef<void(std::string)> explain);

  // Call this when one of Descriptors() is readable, and a few times a second.
  void Service(absl::Time now);
  std::vector<int> Descriptors() const;

 private:
  struct Entry {
    std::optional<TemplateProcess> process;
    absl::Time started;
    absl::Time last_used;
    // This says why there is no template, unless none was wanted.
    std::string failure;
  };

  std::map<std::string, Entry> jobs_;
};

}  // namespace lockstep::daemon
