#include "coordinator/core/job/latest_figures.h"

#include <algorithm>
#include <array>
#include <map>
#include <ranges>
#include <string>
#include <utility>
#include <vector>

#include "common/base/messages.h"
#include "common/base/text.h"
#include "common/job/figures.h"

namespace lockstep::coordinator {
namespace {

// The figures are stored with every step, so there are at most this many names of scores, and as
// many of logged figures.
constexpr size_t kMostFigureNames = 32;
constexpr size_t kLongestFigureName = 100;

using FigureRecords = google::protobuf::RepeatedPtrField<FigureRecord>;

// Keeps each name's newest record, and its newest one up to each of the `checkpoints`. Beyond the
// limit, the names that were given longest ago go.
void PruneFigures(FigureRecords& figures, const std::array<int64_t, 2>& checkpoints) {
  // These have the step of each name's next newer record, for the scores and the logged figures.
  std::array<std::map<std::string, int64_t>, 2> newer_steps;
  std::vector<FigureRecord> kept;
  for (FigureRecord& figure : std::views::reverse(figures)) {
    auto& steps = newer_steps.at(figure.logged() ? 1 : 0);
    const auto newer = steps.find(figure.name());
    const auto is_latest_at = [&](int64_t step) {
      return figure.step() <= step && step < newer->second;
    };
    if (newer == steps.end() ? steps.size() < kMostFigureNames
                             : std::ranges::any_of(checkpoints, is_latest_at)) {
      steps[figure.name()] = figure.step();
      kept.push_back(std::move(figure));
    }
  }
  figures.Assign(kept.rbegin(), kept.rend());
}

}  // namespace

void UpdateLatestFigures(const v1::Event& event, const JobRecord& record,
                         ProgressRecord& progress) {
  FigureRecords& records = *progress.mutable_figures();
  if (event.has_rollback()) {
    EraseIf(records, [&](const FigureRecord& old) { return old.step() > event.rollback().step(); });
  }
  if (!event.has_eval() && !event.has_metrics()) return;
  const Figures figures = FiguresOf(event).value_or(Figures());
  // The last records are kept by preference, so the loss comes last, after the shortest names.
  std::vector<std::pair<std::string, double>> values(figures.values.begin(), figures.values.end());
  std::ranges::stable_sort(values, std::greater(), [](const auto& value) {
    return value.first.ends_with("/loss") ? 0 : value.first.size();
  });
  for (const auto& [name, value] : values) {
    FigureRecord& added = *records.Add();
    added.set_name(Clipped(name, kLongestFigureName));
    added.set_step(figures.step);
    added.set_value(value);
    added.set_logged(event.has_metrics());
  }
  // A rollback returns to the newest checkpoint, which may by then be the one that is due.
  const int64_t interval = record.spec().checkpoint().every_steps();
  const int64_t due = interval > 0 ? figures.step - (figures.step % interval) : 0;
  PruneFigures(records, {record.ledger().saved().step(), due});
}

void DescribeLatestFigures(const ProgressRecord& progress, v1::JobStatus& status) {
  for (const FigureRecord& figure : progress.figures()) {
    auto& values = figure.logged() ? *status.mutable_logged() : *status.mutable_scores();
    values[figure.name()] = figure.value();
    if (!figure.logged()) status.set_scores_step(figure.step());
  }
}

}  // namespace lockstep::coordinator
