#include "common/job/changes.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include "common/base/text.h"

namespace lockstep {

v1::Change MakeChange(int64_t step, std::string_view name, std::string_view before,
                      std::string_view after) {
  constexpr size_t kTextBytes = 1000;
  v1::Change change;
  change.set_step(step);
  change.set_name(Clipped(name, kTextBytes));
  change.set_before(Clipped(before, kTextBytes));
  change.set_after(Clipped(after, kTextBytes));
  return change;
}

void AppendChanges(const Changes& newer, Changes& history) {
  for (const v1::Change& change : newer) {
    *history.Add() = MakeChange(change.step(), change.name(), change.before(), change.after());
  }
  if (history.size() > kMostChangesInRun) {
    history.DeleteSubrange(0, history.size() - kMostChangesInRun);
  }
}

std::string DescribeChanges(const Changes& changes) {
  return absl::StrJoin(changes, "; ", [](std::string* text, const v1::Change& change) {
    absl::StrAppend(text, change.name(), " from ", change.before(), " to ", change.after());
  });
}

}  // namespace lockstep
