#include "common/job/event_text.h"

#include <algorithm>
#include <set>
#include <utility>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "common/base/text.h"
#include "common/job/changes.h"

namespace lockstep {
namespace {

constexpr size_t kStepsAveraged = 50;
constexpr double kSecondsBetweenPlainLines = 5;
constexpr double kSecondsBetweenSnapshotLines = 600;
constexpr int kWidestBar = 30;

std::string Count(int64_t count, const char* noun) {
  return absl::StrCat(count, " ", noun, count == 1 ? "" : "s");
}

std::string FormatScores(const v1::Scores& scores) {
  std::string text;
  for (const auto& [name, value] : std::map(scores.values().begin(), scores.values().end())) {
    absl::StrAppendFormat(&text, "%s %.4f, ", name, value);
  }
  return text + Count(scores.samples(), "sample");
}

std::string FormatGeneration(const v1::GenerationEvent& generation) {
  std::set<std::string> nodes;
  for (const v1::Member& member : generation.members()) nodes.insert(member.node());
  // The steps of a script for torchrun are not known.
  const bool counts_steps = generation.total_steps() > 0 || generation.step() > 0;
  const std::string from = counts_steps ? absl::StrCat(" from step ", generation.step() + 1) : "";
  return absl::StrCat("generation ", generation.generation(), ": ",
                      Count(generation.members_size(), "trainer"), " on ",
                      Count(std::ssize(nodes), "node"), from, " (", generation.reason(), ")");
}

std::string FormatFinished(const v1::FinishedEvent& finished) {
  std::string text = StateName(finished.state());
  if (finished.step() > 0) absl::StrAppend(&text, " after step ", finished.step());
  if (finished.has_error()) return absl::StrCat(text, ": ", finished.error());
  if (finished.has_checkpoint()) {
    absl::StrAppend(&text, "; weights ", finished.weights_hash(), " in ", finished.checkpoint());
  }
  return text;
}

std::string FormatDuration(double seconds) {
  const auto whole = static_cast<int64_t>(std::min(seconds, 1e12));
  return whole < 3600 ? absl::StrFormat("%d:%02d", whole / 60, whole % 60)
                      : absl::StrFormat("%d:%02d:%02d", whole / 3600, whole / 60 % 60, whole % 60);
}

std::map<std::string, double> Sorted(const v1::MetricsEvent& metrics) {
  return {metrics.values().begin(), metrics.values().end()};
}

std::string FormatCheckpoint(const v1::CheckpointEvent& checkpoint) {
  return absl::StrCat("saved step ", checkpoint.step(), checkpoint.tags().empty() ? "" : " as ",
                      absl::StrJoin(checkpoint.tags(), ", "), " in ", checkpoint.path());
}

std::string FormatResumed(const v1::ResumedEvent& resumed) {
  std::string text = absl::StrCat("resumed after step ", resumed.step(), " from ",
                                  resumed.path().empty() ? "a snapshot in memory" : resumed.path());
  if (!resumed.has_exact()) return text;
  return absl::StrCat(text, "; the repeated step agrees ",
                      resumed.exact() ? "bit for bit" : "within the tolerance");
}

std::string FormatSnapshot(const v1::SnapshotEvent& snapshot) {
  if (snapshot.has_path())
    return absl::StrCat("stored the snapshot of step ", snapshot.step(), " in ", snapshot.path());
  return absl::StrFormat("snapshot of step %d: %s", snapshot.step(),
                         FormatCopies(snapshot.bytes(), snapshot.cost_seconds(), snapshot.nodes()));
}

std::optional<std::string> DescribeEvent(const v1::Event& event) {
  switch (event.kind_case()) {
    case v1::Event::kGeneration:
      return FormatGeneration(event.generation());
    case v1::Event::kSkipped:
      return absl::StrCat("step ", event.skipped().step(),
                          " was skipped: ", event.skipped().reason());
    case v1::Event::kEval:
      return absl::StrCat(event.eval().name(), " after step ", event.eval().step(), ": ",
                          FormatScores(event.eval().scores()));
    case v1::Event::kEpoch:
      return absl::StrCat("epoch ", event.epoch().epoch(), " ended after ",
                          Count(event.epoch().samples(), "sample"));
    case v1::Event::kCheckpoint:
      return FormatCheckpoint(event.checkpoint());
    case v1::Event::kMetrics:
      return absl::StrCat("step ", event.metrics().step(), ": ",
                          absl::StrJoin(Sorted(event.metrics()), ", ", absl::PairFormatter(" ")));
    case v1::Event::kResumed:
      return FormatResumed(event.resumed());
    case v1::Event::kChanged:
      return absl::StrCat("changed after step ", event.changed().step(), ": ",
                          DescribeChanges(event.changed().changes()));
    case v1::Event::kSnapshot:
      return FormatSnapshot(event.snapshot());
    case v1::Event::kRollback:
      return absl::StrCat("went back from step ", event.rollback().from_step(), " to step ",
                          event.rollback().step());
    case v1::Event::kRecovery:
      return absl::StrFormat("generation %d is training: it stood still for %.3f s and redid %s",
                             event.recovery().generation(), event.recovery().pause_seconds(),
                             Count(event.recovery().steps_redone(), "step"));
    case v1::Event::kScheduling:
      return absl::StrCat(event.scheduling().action(), ": ", event.scheduling().reason());
    case v1::Event::kWarning:
      return "warning: " + event.warning().message();
    case v1::Event::kFinished:
      return FormatFinished(event.finished());
    default:
      return std::nullopt;
  }
}

}  // namespace

std::string FormatCopies(int64_t bytes, double cost_seconds,
                         const google::protobuf::RepeatedPtrField<std::string>& nodes) {
  return absl::StrFormat("%.1f MB per rank, taken in %.0f ms, in memory on %s",
                         static_cast<double>(bytes) / 1e6, cost_seconds * 1e3,
                         nodes.empty() ? "no node" : absl::StrJoin(nodes, ", "));
}

std::string StateName(v1::JobState state) {
  const std::string& name = v1::JobState_Name(state);
  return name.empty() ? "unknown" : absl::AsciiStrToLower(name.substr(name.rfind('_') + 1));
}

std::optional<std::string> FormatEvent(const v1::Event& event) {
  const std::optional<std::string> line = DescribeEvent(event);
  return line ? std::optional(Printable(*line)) : std::nullopt;
}

void Progress::Update(const v1::Event& event) {
  if (event.has_generation()) total_steps_ = event.generation().total_steps();
  if (!event.has_step()) return;
  // The pause between two generations or epochs says nothing about the speed.
  if (event.step().generation() != last_.generation() || event.step().epoch() != last_.epoch()) {
    recent_.clear();
  }
  last_ = event.step();
  recent_.push_back({event.time(), last_.samples(), last_.loss()});
  if (recent_.size() > kStepsAveraged) recent_.pop_front();
}

std::string Progress::Line(int columns) const {
  if (recent_.empty()) return "";
  double loss = 0;
  int64_t samples = -recent_.front().samples;
  for (const Sample& step : recent_) {
    loss += step.loss / static_cast<double>(recent_.size());
    samples += step.samples;
  }
  std::string text = absl::StrCat("step ", last_.step());
  if (total_steps_ > 0) absl::StrAppend(&text, "/", total_steps_);
  absl::StrAppendFormat(&text, "  epoch %d  loss %.4f", last_.epoch(), loss);
  if (const double seconds = recent_.back().time - recent_.front().time; seconds > 0) {
    absl::StrAppendFormat(&text, "  %.0f samples/s", static_cast<double>(samples) / seconds);
    if (total_steps_ > 0) {
      const auto steps_left = static_cast<double>(total_steps_ - last_.step());
      absl::StrAppend(
          &text, "  ",
          FormatDuration(steps_left * seconds / static_cast<double>(recent_.size() - 1)), " left");
    }
  }
  if (columns == 0) return text;

  // A line that wraps could not be drawn over.
  const int width = std::min(kWidestBar, columns - 2 - static_cast<int>(text.size()));
  if (width < 5 || total_steps_ == 0) return text.substr(0, columns - 1);
  const double filled =
      width * static_cast<double>(last_.step()) / static_cast<double>(total_steps_);
  std::string bar;
  for (int cell = 1; cell <= width; ++cell) bar += cell <= filled ? "█" : "░";
  return absl::StrCat(bar, " ", text);
}

std::optional<std::string> EventPrinter::LineFor(const v1::Event& event) {
  progress_.Update(event);
  const auto is_due = [&](double told_at) {
    return event.time() >= told_at + kSecondsBetweenPlainLines;
  };
  if (event.has_step()) {
    if (!progress_lines_ || !is_due(progress_told_at_)) return std::nullopt;
    progress_told_at_ = event.time();
    return progress_.Line(0);
  }
  if (event.has_snapshot() && !event.snapshot().has_path()) {
    if (event.time() < snapshot_told_at_ + kSecondsBetweenSnapshotLines) return std::nullopt;
    snapshot_told_at_ = event.time();
  }
  if (!event.metrics().values().empty()) {
    Series& series = series_[Sorted(event.metrics()).begin()->first];
    const int64_t step = event.metrics().step();
    const bool every_step = std::exchange(series.last_step, step) == step - 1;
    if (every_step && !is_due(series.told_at)) return std::nullopt;
    series.told_at = event.time();
  }
  return FormatEvent(event);
}

}  // namespace lockstep
