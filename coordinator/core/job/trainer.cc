#include "coordinator/core/job/trainer.h"

#include <csignal>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/strip.h>

#include "common/os/process.h"

namespace lockstep::coordinator {
namespace {

// A member below this share of the median member's speed is called slow.
constexpr double kSlow = 0.7;

// What a killed process printed last is rarely why it was killed.
bool OutputExplainsExit(const v1::ProcessEnd& end) {
  return end.signal() != SIGKILL || end.stopped();
}

std::string ActivityOf(const Trainer& trainer) {
  if (trainer.in_gang() && trainer.record.pid() > 0) return "running";
  if (trainer.lost()) return "silent";
  if (trainer.status.has_evaluation()) return "evaluating";
  if (trainer.status.awaits_save()) return "waiting for a checkpoint";
  switch (trainer.status.phase()) {
    case v1::PHASE_BETWEEN_STEPS:
      return trainer.status.has_holding() ? "between epochs" : "warming up";
    case v1::PHASE_HALTED:
      return trainer.record.member() ? "halted" : "waiting for a seat";
    case v1::PHASE_JOINING:
      return trainer.record.receives() ? "receiving the state" : "forming the group";
    case v1::PHASE_TRAINING:
      return "training";
    case v1::PHASE_AT_BARRIER:
      return "at the barrier";
    case v1::PHASE_AT_END:
      return "finishing";
    default:
      return trainer.record.attached() && !trainer.heard() ? "reattaching" : "starting";
  }
}

}  // namespace

std::string NameOfRank(int rank, const std::string& node) {
  return absl::StrCat("rank ", rank, " on ", node);
}

std::string NameOfSeveral(const std::string& first, size_t count) {
  return count == 1 ? first : absl::StrCat(first, " and ", count - 1, " more");
}

std::string Trainer::Name() const {
  return record.generation() > 0 || in_gang()
             ? NameOfRank(record.rank(), record.node())
             : absl::StrCat("the trainer in slot ", record.slot(), " of ", record.node());
}

std::string Trainer::DescribeExit(const v1::ProcessEnd& end) const {
  if (!failure.empty()) return absl::StrCat(Name(), " failed: ", failure);
  std::string text = absl::StrCat(Name(), " ", DescribeEnd(end.exit_code(), end.signal()));
  if (record.overdue()) {
    text = Name() + " left its training loop, and had not exited when workers.grace was over";
  } else if (IsCleanExit(end)) {
    // The last line of output explains a clean exit only if Lockstep's library printed it.
    std::string_view why = end.last_words();
    return absl::StrCat(text, absl::ConsumePrefix(&why, "lockstep:")
                                  ? absl::StrCat(":", why)
                                  : " before its training loop ended");
  }
  if (end.last_words().empty() || !OutputExplainsExit(end)) return text;
  return absl::StrCat(end.traceback().empty() ? text : Name() + " failed", ": ", end.last_words());
}

const std::string& Trainer::TracebackAt(const v1::ProcessEnd& end) const {
  return failure.empty() && OutputExplainsExit(end) ? end.traceback() : traceback;
}

v1::Member Trainer::AsMember() const {
  v1::Member member;
  member.set_rank(record.rank());
  member.set_pid(record.pid());
  member.set_node(record.node());
  return member;
}

v1::TrainerSummary Trainer::Summarize(absl::Duration heartbeat_timeout) const {
  v1::TrainerSummary summary;
  if (has_rank()) summary.set_rank(record.rank());
  summary.set_node(record.node());
  summary.set_slot(record.slot());
  summary.set_pid(record.pid());
  summary.set_activity(ActivityOf(*this));
  if (!record.member()) return summary;
  const v1::Pulse& heartbeat = hang_detector.heartbeat();
  summary.set_micro_batches(heartbeat.micro_batches());
  if (heartbeat.speed() > 0) summary.set_speed(heartbeat.speed());
  if (heartbeat.speed() > 0 && heartbeat.speed() < kSlow) {
    absl::StrAppendFormat(summary.mutable_activity(), " (slow: %.0f%% of the others' speed)",
                          100 * heartbeat.speed());
  }
  if (hang_detector.standstill() > heartbeat_timeout && !lost()) {
    absl::StrAppend(summary.mutable_activity(), " (",
                    absl::ToInt64Seconds(hang_detector.standstill()), " s in ",
                    hang_detector.activity(), ")");
  }
  return summary;
}

}  // namespace lockstep::coordinator
