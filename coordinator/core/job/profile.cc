#include "coordinator/core/job/profile.h"

#include <algorithm>

namespace lockstep::coordinator {
namespace {

// A profile has this many spans over all members, but each member is asked for at least a few.
constexpr int kProfileSpans = 1 << 18;
constexpr int kSpansPerMember = 64;

}  // namespace

bool RequestTimelines(Roster& roster) {
  const std::vector<Trainer*> members = roster.Members();
  for (Trainer* member : members) {
    member->timeline_spans = std::max<int>(kSpansPerMember, kProfileSpans / members.size());
    member->timeline.reset();
    roster.NoteNewOrders();
  }
  return !members.empty();
}

void OnTimeline(Roster& roster, Trainer& trainer, const v1::Timeline& timeline) {
  if (std::exchange(trainer.timeline_spans, 0) == 0) return;
  trainer.timeline = timeline;
  if (!AwaitsTimelines(roster)) roster.NoteNewOrders();
}

bool AwaitsTimelines(const Roster& roster) {
  return roster.AnyLive([](const Trainer& trainer) { return trainer.timeline_spans > 0; });
}

v1::ProfileJobResponse CollectTimelines(const Roster& roster) {
  v1::ProfileJobResponse profile;
  for (const auto& [id, trainer] : roster.trainers()) {
    if (!trainer.record.member()) continue;
    v1::MemberTimeline& member = *profile.add_members();
    member.set_rank(trainer.record.rank());
    member.set_node(trainer.record.node());
    if (trainer.timeline) *member.mutable_timeline() = *trainer.timeline;
  }
  std::sort(profile.mutable_members()->begin(), profile.mutable_members()->end(),
            [](const auto& a, const auto& b) { return a.rank() < b.rank(); });
  return profile;
}

}  // namespace lockstep::coordinator
