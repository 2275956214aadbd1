#pragma once

#include <optional>
#include <span>
#include <vector>

#include "coordinator/core/job/trainer.h"

// The choices within a regroup that depend on nothing but the trainers, given oldest first.
namespace lockstep::coordinator {

// The holder whose state the job continues from, or null. A state from a later generation wins
// over a later step from an earlier one, since those steps were given up and redone. Among equals,
// one that is not leaving is preferred.
Trainer* Furthest(std::span<Trainer* const> trainers);

// Whether `trainer` holds the very state that `source` holds.
bool HoldsSameState(const Trainer& trainer, const Trainer& source);

// `trainers` in the order of rank: node by node, beginning with the oldest trainer's, and by slot
// within a node. Adjacent ranks keep most of a ring's traffic inside the nodes.
std::vector<Trainer*> InRankOrder(std::vector<Trainer*> trainers);

// The one of `candidates` that `members` can best do without: the youngest, unless the state
// depends on it.
Trainer* MostExpendable(std::span<Trainer* const> candidates, std::span<Trainer* const> members);

struct BrokenLink {
  Trainer* blamed;
  Trainer* peer;
};

// A link that a member found broken, from the member that has the most of them. That one is
// blamed, unless it has the furthest state and its peer does not.
std::optional<BrokenLink> WorstLink(std::span<Trainer* const> members);

}  // namespace lockstep::coordinator
