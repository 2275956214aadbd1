#include "coordinator/core/job/event_log.h"

#include <algorithm>

#include "common/job/steps.h"
#include "common/net/protocol.h"
#include "coordinator/core/job/latest_figures.h"

namespace lockstep::coordinator {
namespace {

constexpr size_t kWarningsRemembered = 1000;

}  // namespace

v1::Event& EventLog::Append(v1::Event event) {
  progress_.set_last_seq(progress_.last_seq() + 1);
  event.set_job(job_.str());
  event.set_seq(progress_.last_seq());
  return events_.emplace_back(std::move(event));
}

v1::Event& EventLog::Add(absl::Time now) {
  v1::Event& event = Append({});
  event.set_time(UnixSeconds(now));
  return event;
}

void EventLog::Warn(std::string message, absl::Time now, const std::string& traceback) {
  v1::WarningEvent& warning = *Add(now).mutable_warning();
  warning.set_message(std::move(message));
  if (!traceback.empty()) warning.set_traceback(traceback);
}

void EventLog::WarnOnce(std::string message, absl::Time now) {
  if (warned_.size() < kWarningsRemembered && warned_.insert(message).second)
    Warn(std::move(message), now);
}

void EventLog::Finish(const v1::FinishedEvent& outcome, absl::Time now) {
  *Add(now).mutable_finished() = outcome;
  warned_.clear();
}

void EventLog::RecordStep(const v1::Event& reported) {
  const auto [generation, step] = GenerationAndStep(reported);
  if (step <= progress_.step()) return;
  AccountTime(generation, step, reported.time());
  Append(reported);
  progress_.set_step(step);
  if (!reported.has_step()) return;
  progress_.set_loss(reported.step().loss());
  NoteStep(step);
}

void EventLog::NoteStep(int64_t step) {
  progress_.set_step(step);
  if (step <= progress_.furthest_step()) return;
  progress_.set_furthest_step(step);
  progress_.set_failures(0);
}

void EventLog::RecordLog(const v1::LogCall& call) {
  if (progress_.has_last_log() && Order(call.key()) <= Order(progress_.last_log())) return;
  *progress_.mutable_last_log() = call.key();
  v1::Event& event = Append({});
  event.set_time(call.time());
  event.mutable_metrics()->set_step(call.key().step());
  event.mutable_metrics()->set_epoch(call.key().epoch());
  *event.mutable_metrics()->mutable_values() = call.values();
}

void EventLog::AccountTime(int64_t generation, int64_t step, double time) {
  constexpr double kSmoothing = 0.1;
  // Two nodes' clocks may disagree.
  const double interval = std::max(0.0, time - progress_.last_step_time());
  const double usual = progress_.step_seconds();
  if (progress_.last_generation() == 0) {
    progress_.set_first_step_time(time);
  } else if (generation == progress_.last_generation()) {
    // A single long interval, such as an evaluation, says little about the steps.
    progress_.set_step_seconds(
        usual == 0 ? interval : usual + (kSmoothing * (std::min(interval, 2 * usual) - usual)));
  } else {
    v1::Event& event = Append({});
    event.set_time(time);
    v1::RecoveryEvent& recovery = *event.mutable_recovery();
    recovery.set_generation(generation);
    recovery.set_transfer_bytes(transfer_.first);
    recovery.set_transfer_seconds(transfer_.second);
    recovery.set_pause_seconds(std::max(0.0, interval - usual));
    recovery.set_steps_redone(std::max<int64_t>(0, progress_.begun_step() - step + 1));
    progress_.set_lost_seconds(progress_.lost_seconds() + recovery.pause_seconds());
  }
  if (generation != progress_.last_generation()) progress_.clear_begun_step();
  progress_.set_last_generation(generation);
  progress_.set_last_step_time(time);
}

void EventLog::NoteAbandoned(int64_t step) {
  progress_.set_begun_step(std::max(progress_.begun_step(), step));
}

std::optional<double> EventLog::Goodput(bool stalled, absl::Time now) const {
  const double trained = progress_.last_step_time() - progress_.first_step_time();
  if (trained <= 0) return std::nullopt;
  const double pause = stalled ? std::max(0.0, UnixSeconds(now) - progress_.last_step_time()) : 0;
  return std::max(0.0, trained - progress_.lost_seconds()) / (trained + pause);
}

bool EventLog::CloseEpoch(int64_t epoch) {
  if (epoch < progress_.epochs_announced()) return false;
  progress_.set_epochs_announced(epoch + 1);
  return true;
}

void EventLog::ContinueFrom(const v1::Position& position, absl::Time now) {
  const int64_t step = position.step();
  // The next step's earlier passes will not run again, so what they have logged stands.
  const bool keeps_logs = position.passes() > 0 && step >= progress_.step();
  if (step < progress_.step()) {
    v1::RollbackEvent& rollback = *Add(now).mutable_rollback();
    rollback.set_from_step(progress_.step());
    rollback.set_step(step);
    progress_.set_epochs_announced(std::min(progress_.epochs_announced(), position.epoch()));
    NoteAbandoned(progress_.step());
    progress_.set_lost_seconds(
        progress_.lost_seconds() +
        (static_cast<double>(progress_.step() - step) * progress_.step_seconds()));
  }
  if (progress_.last_log().step() > step && !keeps_logs) {
    // That step's body will not run again, but what follows it will.
    v1::CallKey& last = *progress_.mutable_last_log();
    last.set_step(step);
    last.set_epoch(position.epoch());
    last.set_section(v1::SECTION_STEP_BODY);
    last.set_call(INT32_MAX);
  }
  progress_.set_step(step);
}

void EventLog::NoteTracked(int64_t seq) {
  progress_.set_tracked_seq(std::max(progress_.tracked_seq(), std::min(seq, progress_.last_seq())));
}

void EventLog::UpdateFigures(const JobRecord& record) {
  for (const v1::Event& event : events_) UpdateLatestFigures(event, record, progress_);
}

int EventLog::CountFailure() {
  progress_.set_failures(progress_.failures() + 1);
  return progress_.failures();
}

}  // namespace lockstep::coordinator
