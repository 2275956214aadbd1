#pragma once

#include <optional>
#include <span>
#include <string>
#include <utility>

#include <absl/time/time.h>

#include "coordinator/core/job/in_place/job_definition.h"
#include "coordinator/core/job/trainer.h"

namespace lockstep::coordinator {

// An ExchangeVersionChooser picks the exchange version that a job trains with. The members of a
// generation must all have the same, but during a rolling upgrade a job's trainers differ. The job
// then takes the version that most of them have. Each change costs a checkpoint and a restore, so
// the job goes up to a newer version at once, but is slow to go back.
//
// InPlaceRecovery owns it. It is not thread-safe.
class ExchangeVersionChooser {
 public:
  // An older version must have had the majority for `patience`.
  explicit ExchangeVersionChooser(absl::Duration patience) : patience_(patience) {}

  // Lets the version on `node` win for as long as the job has a trainer there. That is needed when
  // no other node has the job's checkpoint.
  void PinToNode(std::string node) { pinned_node_ = std::move(node); }

  // Trainers that have yet to attach count for the `current` version, and so does a tie.
  int Choose(std::span<const Trainer* const> trainers, int current, const JobDefinition& definition,
             absl::Time now);

 private:
  const absl::Duration patience_;
  std::optional<std::string> pinned_node_;
  std::optional<absl::Time> older_leads_since_;
};

// Returns whether the trainer has this exchange version, or has yet to say which it has.
inline bool IsCompatible(const Trainer& trainer, int version) {
  return !trainer.record.attached() || trainer.record.exchange_version() == version;
}

}  // namespace lockstep::coordinator
