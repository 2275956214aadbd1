#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include <absl/status/status.h>

#include "coordinator/core/job/in_place/job_size.h"
#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// A JobDefinition holds what all trainers of a job must agree on: the fingerprint, the batch sizes
// and the last step. The first trainer to attach defines them. InPlaceRecovery owns it. It is not
// thread-safe.
class JobDefinition {
 public:
  // The spec in `stored` must outlive the definition.
  explicit JobDefinition(const JobRecord& stored);
  void Save(JobRecord& record);

  bool known() const { return definition_.has_value(); }
  // Makes `offered` the job's definition, unless it is too large to be stored.
  absl::Status Adopt(const v1::Definition& offered);
  // Says how `offered` differs from the known definition. An empty text means that they agree.
  std::string DifferencesFrom(const v1::Definition& offered) const;
  // A newer release may pin more settings, so its definition replaces one that it agrees with.
  void AdoptIfNewer(const v1::Definition& agreeing);
  // Frees the fingerprint, which can be large, when the job has ended.
  void DropFingerprint();

  int64_t total_steps() const { return known() ? definition_->total_steps() : 0; }
  // Returns whether the fingerprint covers the kernels' settings, as in reproducible mode.
  bool PinsKernels() const;
  JobSize Size() const;

 private:
  const v1::JobSpec& spec_;
  std::optional<v1::Definition> definition_;
  // A definition can take megabytes, so Save() copies it only after a change.
  bool changed_ = false;
};

}  // namespace lockstep::coordinator
