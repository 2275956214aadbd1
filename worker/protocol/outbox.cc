#include "worker/protocol/outbox.h"

#include <utility>

#include "common/job/steps.h"

namespace lockstep::engine {
namespace {

// This bounds the memory in a very long absence of the coordinator.
constexpr size_t kMostReportsKept = 200'000;
constexpr size_t kBytesPerMessage = 4 << 20;

}  // namespace

void Outbox::Update(absl::FunctionRef<void(v1::TrainerStatus&)> change) {
  change(status_);
  status_.set_sequence(status_.sequence() + 1);
}

void Outbox::ReportStep(v1::Event step) {
  // The coordinator took what it wanted of a generation's steps before it began the next.
  const int64_t generation = GenerationAndStep(step).first;
  DropStepsWhile([&](const v1::Event& old) {
    return GenerationAndStep(old).first != generation || steps_.size() >= kMostReportsKept;
  });
  steps_.push_back(std::move(step));
}

void Outbox::ReportLog(v1::LogCall call) {
  if (logs_.size() >= kMostReportsKept) logs_.pop_front();
  logs_.push_back(std::move(call));
}

void Outbox::Rewind() {
  steps_sent_ = 0;
  sequence_sent_ = 0;
}

bool Outbox::Fill(const v1::TrainerOrders& orders, v1::AttachTrainerRequest& request) {
  const bool sends_steps = orders.leads() || status_.phase() != v1::PHASE_TRAINING;
  for (size_t bytes = 0; sends_steps && steps_sent_ < steps_.size(); ++steps_sent_) {
    // The logs and the status must not overtake the steps.
    if (bytes > kBytesPerMessage) return false;
    bytes += (*request.add_steps() = steps_[steps_sent_]).ByteSizeLong();
  }
  size_t bytes = 0;
  for (auto log = logs_.begin(); orders.leads() && log != logs_.end() && bytes < kBytesPerMessage;
       ++log) {
    bytes += (*request.add_logs() = *log).ByteSizeLong();
  }
  if (has_new_status()) *request.mutable_status() = status_;
  sequence_sent_ = status_.sequence();
  return true;
}

void Outbox::DropRecorded(const v1::TrainerOrders& orders) {
  DropStepsWhile([&](const v1::Event& step) {
    return GenerationAndStep(step).second <= orders.recorded_step();
  });
  while (orders.has_recorded_log() && !logs_.empty() &&
         Order(logs_.front().key()) <= Order(orders.recorded_log())) {
    logs_.pop_front();
  }
}

void Outbox::DropStepsWhile(absl::FunctionRef<bool(const v1::Event&)> obsolete) {
  while (!steps_.empty() && obsolete(steps_.front())) {
    steps_.pop_front();
    if (steps_sent_ > 0) --steps_sent_;
  }
}

}  // namespace lockstep::engine
