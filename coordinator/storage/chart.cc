#include "coordinator/storage/chart.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "common/base/messages.h"
#include "common/base/text.h"

namespace lockstep::coordinator {
namespace {

constexpr int kPoints = 600;
constexpr int kChanges = 200;
constexpr int kStints = 2000;
constexpr size_t kReasonBytes = 200;

void Merge(Chart::Point& into, const Chart::Point& later) {
  into.set_step(later.step());
  into.set_time(later.time());
  into.set_steps(into.steps() + later.steps());
  into.set_loss(into.loss() + later.loss());
  into.set_samples(into.samples() + later.samples());
  into.set_seconds(into.seconds() + later.seconds());
}

void AddStep(Chart& chart, const v1::StepEvent& step, double time) {
  if (!std::isfinite(step.loss())) return;
  auto& points = *chart.mutable_points();
  Chart::Point point;
  point.set_step(step.step());
  point.set_time(time);
  point.set_steps(1);
  point.set_loss(step.loss());
  if (!points.empty() && step.generation() == chart.generation() &&
      time > points.rbegin()->time()) {
    point.set_samples(step.samples());
    point.set_seconds(time - points.rbegin()->time());
  }
  chart.set_generation(step.generation());
  if (!points.empty() && points.rbegin()->steps() < chart.stride())
    return Merge(*points.rbegin(), point);
  if (points.size() >= kPoints) {
    for (int index = 0; index < kPoints; index += 2) {
      Merge(points[index], points[index + 1]);
      points.SwapElements(index / 2, index);
    }
    points.DeleteSubrange(kPoints / 2, points.size() - (kPoints / 2));
    chart.set_stride(2 * std::max<int64_t>(1, chart.stride()));
  }
  points.Add(std::move(point));
}

// Notes that from `time` on the job has so many members on each node.
void SetMembers(Chart& chart, std::map<std::string, int> members, double time) {
  for (Chart::Stint& stint : *chart.mutable_stints()) {
    if (stint.to() > 0) continue;
    const auto now = members.find(stint.node());
    if (now != members.end() && now->second == stint.trainers()) {
      members.erase(now);
    } else {
      stint.set_to(time);
    }
  }
  for (const auto& [node, trainers] : members) {
    Chart::Stint& stint = *chart.add_stints();
    stint.set_node(node);
    stint.set_trainers(trainers);
    stint.set_from(time);
  }
  int excess = chart.stints_size() - kStints;
  EraseIf(*chart.mutable_stints(),
          [&](const Chart::Stint& stint) { return stint.to() > 0 && excess-- > 0; });
}

void AddGeneration(Chart& chart, const v1::GenerationEvent& generation, double time) {
  Chart::Change& change = *chart.add_changes();
  change.set_generation(generation.generation());
  change.set_step(generation.step());
  change.set_time(time);
  change.set_world_size(generation.members_size());
  change.set_reason(Clipped(generation.reason(), kReasonBytes));
  if (chart.changes_size() > kChanges) chart.mutable_changes()->DeleteSubrange(0, 1);
  std::map<std::string, int> members;
  for (const v1::Member& member : generation.members()) ++members[member.node()];
  SetMembers(chart, std::move(members), time);
}

}  // namespace

void ExtendChart(Chart& chart, const v1::Event& event) {
  chart.set_seq(event.seq());
  const std::string& action = event.scheduling().action();
  if (event.has_step()) {
    AddStep(chart, event.step(), event.time());
  } else if (event.has_generation()) {
    AddGeneration(chart, event.generation(), event.time());
  } else if (event.has_rollback()) {
    EraseIf(*chart.mutable_points(),
            [&](const Chart::Point& point) { return point.step() > event.rollback().step(); });
  } else if (event.has_finished() || action == "suspended" || action == "paused") {
    SetMembers(chart, {}, event.time());
  }
}

}  // namespace lockstep::coordinator
