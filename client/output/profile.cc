#include "client/output/profile.h"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <utility>

#include <absl/strings/str_cat.h>
#include <nlohmann/json.hpp>

#include "client/output/json.h"

namespace lockstep::client {
namespace {

using nlohmann::ordered_json;

std::pair<Profile::Category, std::string_view> Classify(v1::Activity activity) {
  switch (activity) {
    case v1::ACTIVITY_LOADING:
      return {Profile::kData, "data"};
    case v1::ACTIVITY_FORWARD:
      return {Profile::kCompute, "forward"};
    case v1::ACTIVITY_BACKWARD:
      return {Profile::kCompute, "backward"};
    case v1::ACTIVITY_REDUCING:
      return {Profile::kReduce, "reduce"};
    case v1::ACTIVITY_STEP_BODY:
      return {Profile::kOptimizer, "optimizer"};
    case v1::ACTIVITY_EVALUATING:
      return {Profile::kOther, "evaluation"};
    case v1::ACTIVITY_COPYING:
      return {Profile::kOther, "copying the state"};
    case v1::ACTIVITY_COMPARING:
      return {Profile::kOther, "comparing the state"};
    case v1::ACTIVITY_WAITING:
      return {Profile::kOther, "waiting for the coordinator"};
    default:
      return {Profile::kOther, "the program's own code"};
  }
}

// Splits each reduction into waiting and reducing, as profile.h explains.
void SplitOffWaiting(std::vector<Profile::Member>& members) {
  std::map<int64_t, double> shortest;
  for (const Profile::Member& member : members) {
    for (const Profile::Slice& slice : member.slices) {
      if (slice.category != Profile::kReduce) continue;
      double& seconds = shortest.try_emplace(slice.step, slice.length).first->second;
      seconds = std::min(seconds, slice.length);
    }
  }
  for (Profile::Member& member : members) {
    for (Profile::Slice slice : std::exchange(member.slices, {})) {
      const double waited =
          slice.category == Profile::kReduce ? slice.length - shortest.at(slice.step) : 0;
      if (waited > 0)
        member.slices.push_back({slice.step, Profile::kWaiting, "waiting", slice.start, waited});
      slice.start += waited;
      slice.length -= waited;
      member.slices.push_back(slice);
    }
  }
}

}  // namespace

absl::StatusOr<Profile> Profile::FromTimelines(const v1::ProfileJobResponse& timelines,
                                               int most_steps) {
  Profile profile;
  for (const v1::MemberTimeline& member : timelines.members()) {
    if (!member.has_timeline()) {
      return absl::UnavailableError(
          absl::StrCat("rank ", member.rank(), " on ", member.node(),
                       " did not answer; see 'lockstep status', and try again"));
    }
    // A timeline begins and ends within a step, so its first and last steps are incomplete.
    const auto& spans = member.timeline().spans();
    profile.first_step =
        std::max(profile.first_step, spans.empty() ? 0 : spans.begin()->step() + 1);
    profile.last_step =
        std::min(profile.last_step, spans.empty() ? -1 : spans.rbegin()->step() - 1);
  }
  if (timelines.members().empty() || profile.first_step > profile.last_step) {
    return absl::UnavailableError(
        "the job's trainers have too few steps behind them together; try again later");
  }
  profile.first_step = std::max(profile.first_step, profile.last_step - most_steps + 1);

  for (const v1::MemberTimeline& timeline : timelines.members()) {
    Member& member =
        profile.members.emplace_back(Member{.rank = timeline.rank(), .node = timeline.node()});
    const auto& spans = timeline.timeline().spans();
    for (int i = 0; i + 1 < spans.size(); ++i) {
      const v1::Span& span = spans[i];
      if (span.step() < profile.first_step || span.step() > profile.last_step) continue;
      const auto [category, name] = Classify(span.activity());
      member.slices.push_back({span.step(), category, name, span.start(),
                               std::max(0.0, spans[i + 1].start() - span.start())});
    }
  }
  SplitOffWaiting(profile.members);
  return profile;
}

std::array<double, Profile::kCategoryNames.size()> Profile::Member::MillisecondsPerStep(
    int64_t steps) const {
  std::array<double, kCategoryNames.size()> times{};
  for (const Slice& slice : slices)
    times[slice.category] += 1e3 * slice.length / static_cast<double>(steps);
  return times;
}

std::string Profile::Json() const {
  ordered_json ranks = ordered_json::array();
  for (const Member& member : members) {
    ordered_json& row =
        ranks.emplace_back(ordered_json{{"rank", member.rank}, {"node", member.node}});
    const auto times = member.MillisecondsPerStep(steps());
    for (size_t category = 0; category < times.size(); ++category)
      row[absl::StrCat(kCategoryNames[category], "_ms")] = times[category];
    row["step_ms"] = std::reduce(times.begin(), times.end());
  }
  return DumpJson({{"first_step", first_step}, {"last_step", last_step}, {"ranks", ranks}}) + "\n";
}

std::string Profile::Trace() const {
  // Times are whole numbers, because viewers drop slices that overlap by a rounding error.
  const auto microseconds = [](double seconds) { return std::llround(seconds * 1e6); };
  ordered_json events = ordered_json::array();
  for (const Member& member : members) {
    const int process = member.rank + 1;  // Viewers take 0 for the kernel's idle task.
    events.push_back(
        {{"ph", "M"},
         {"name", "process_name"},
         {"pid", process},
         {"args", {{"name", absl::StrCat("rank ", member.rank, " on ", member.node)}}}});
    int64_t end = 0;
    for (const Slice& slice : member.slices) {
      const int64_t start = std::max<int64_t>(end, microseconds(slice.start));
      end = std::max<int64_t>(start, microseconds(slice.start + slice.length));
      events.push_back({{"ph", "X"},
                        {"name", slice.name},
                        {"cat", kCategoryNames[slice.category]},
                        {"pid", process},
                        {"tid", process},
                        {"ts", start},
                        {"dur", end - start},
                        {"args", {{"step", slice.step}}}});
    }
  }
  return DumpJson({{"displayTimeUnit", "ms"}, {"traceEvents", events}}) + "\n";
}

}  // namespace lockstep::client
