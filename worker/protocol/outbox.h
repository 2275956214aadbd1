#pragma once

#include <cstddef>
#include <cstdint>
#include <deque>

#include "lockstep/v1/trainer_service.pb.h"
#include "worker/protocol/reporter.h"

namespace lockstep::engine {

// Holds what a trainer has reported until the coordinator has recorded it, and chooses what goes
// into each message. It does no I/O, and is not thread-safe.
//
// Every member keeps the steps, since the leader may die with them. The leader sends them as they
// come, and any other member only once it has stopped training. Only the leader sends logs.
class Outbox final : public Reporter {
 public:
  void Update(absl::FunctionRef<void(v1::TrainerStatus&)> change) override;
  void ReportStep(v1::Event step) override;
  void ReportLog(v1::LogCall call) override;

  // Whether the status has changed since it was last sent.
  bool has_new_status() const { return sequence_sent_ != status_.sequence(); }

  // Takes everything to be unsent, as it is at the start of a stream.
  void Rewind();
  // Moves what is unsent into `request`. Returns false if more remains than one message takes.
  bool Fill(const v1::TrainerOrders& orders, v1::AttachTrainerRequest& request);
  // Forgets the steps and logs that the orders say are recorded.
  void DropRecorded(const v1::TrainerOrders& orders);

 private:
  void DropStepsWhile(absl::FunctionRef<bool(const v1::Event&)> obsolete);

  v1::TrainerStatus status_;
  int64_t sequence_sent_ = 0;
  std::deque<v1::Event> steps_;
  size_t steps_sent_ = 0;
  std::deque<v1::LogCall> logs_;
};

}  // namespace lockstep::engine
