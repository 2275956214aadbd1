#include "coordinator/core/job/in_place/leavers.h"

#include <algorithm>
#include <set>
#include <tuple>

#include <absl/strings/str_cat.h>

namespace lockstep::coordinator {

void ChooseLeavers(const Nodes& nodes, const JobSize& size, int places, const Lifecycle& lifecycle,
                   Roster& roster, Membership& membership) {
  std::set<WorkerId> closed;
  for (const auto& [worker, node] : nodes) {
    if (!node.open()) closed.insert(worker);
  }
  const auto is_drained = [&](const Trainer* trainer) { return closed.contains(trainer->worker); };
  const auto must_go = [&](const Trainer* trainer) {
    return trainer->record.evicted() || is_drained(trainer);
  };
  const std::vector<Trainer*> members = roster.Members();
  if (std::ssize(members) - std::ranges::count_if(members, must_go) > size.MostMembers())
    membership.Halt(v1::HALT_AT_BOUNDARY,
                    absl::StrCat("the job was scaled to ", size.MostMembers()));
  if (std::ssize(members) < size.min && !membership.halting())
    membership.Halt(v1::HALT_AT_BOUNDARY, "workers.min was raised");

  std::vector<Trainer*> live = roster.Live();
  const auto dispensability = [&](const Trainer* trainer) {
    return std::tuple(!trainer->record.member(), !trainer->holds_state(),
                      trainer->id != membership.restorer());
  };
  if (!std::ranges::is_sorted(live, {}, dispensability))
    std::ranges::stable_sort(live, {}, dispensability);
  const bool holders_left = membership.HoldersLeft();
  for (Trainer* trainer : live) {
    trainer->leaving = must_go(trainer) || places-- <= 0;
    if (!trainer->leaving || !lifecycle.training()) continue;
    if (!trainer->record.member()) {
      if (holders_left || trainer->record.generation() == 0) membership.Remove(*trainer);
    } else if (must_go(trainer)) {
      membership.Halt(v1::HALT_AT_BOUNDARY,
                      is_drained(trainer) ? trainer->Name() + " was drained" : "");
    }
  }
}

}  // namespace lockstep::coordinator
