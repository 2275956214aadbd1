#pragma once

#include <optional>
#include <span>
#include <string>

#include <absl/time/time.h>

#include "coordinator/core/job/trainer.h"

namespace lockstep::coordinator {

// Chooses the exchange version that a job trains with while its trainers differ in that, as they do
// during a rolling upgrade. It is the one that most of them have. Each change costs a save and a
// restart, so the job goes up to a newer version at once, but is slow to go back.
class ExchangeVersionChooser {
 public:
  // An older version must have had the majority for `patience`.
  explicit ExchangeVersionChooser(absl::Duration patience) : patience_(patience) {}

  // No other node has the job's checkpoint. So this node's version holds while it has a trainer.
  void FollowNode(std::string node) { followed_node_ = std::move(node); }

  // Trainers that have yet to attach count for the job's present version, and so does a tie.
  int Choose(std::span<Trainer* const> trainers, const JobRecord& job, absl::Time now);

 private:
  const absl::Duration patience_;
  std::optional<std::string> followed_node_;
  std::optional<absl::Time> older_leads_since_;
};

// Whether the trainer has the job's exchange version, or has yet to say which it has.
inline bool IsCompatible(const Trainer& trainer, const JobRecord& job) {
  return !trainer.record.attached() || trainer.record.exchange_version() == job.exchange_version();
}

}  // namespace lockstep::coordinator
