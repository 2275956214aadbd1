#pragma once

#include <algorithm>
#include <optional>

#include "common/job/batch_sizes.h"

namespace lockstep::coordinator {

// A JobSize says how many trainers a job with in-place recovery has a use for. The first four
// fields are the job's `workers` keys.
struct JobSize {
  // Returns how many of so many slots the job would fill with members.
  int Useful(int slots) const {
    slots = std::min(slots, max);
    if (!batches || take_all) return slots;
    return std::max(batches->UsefulTrainers(slots), std::min(slots, min));
  }
  int MostMembers() const { return Useful(max); }
  int MostTrainers() const { return MostMembers() + spares; }
  // Returns the size of the next generation: as many of the `headcount` trainers as are useful, or
  // the present `members` if those are more.
  int RanksToFill(int members, int headcount) const {
    return std::min(MostMembers(), std::max(members, Useful(headcount)));
  }

  int min = 1;
  int max = 1;
  int spares = 0;
  bool take_all = false;
  // These are unknown until a command's first trainer has reported them.
  std::optional<BatchSizes> batches;
};

}  // namespace lockstep::coordinator
