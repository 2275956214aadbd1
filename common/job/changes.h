#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "lockstep/v1/event.pb.h"

// A run records the settings that were changed on purpose when it resumed. The record travels with
// the orders and is in every checkpoint, so its size is bounded.
namespace lockstep {

using Changes = google::protobuf::RepeatedPtrField<v1::Change>;

// One resume records this many changes, and a run keeps its newest kMostChangesInRun.
inline constexpr int kMostChangesAtOnce = 64;
inline constexpr int kMostChangesInRun = 256;

// Returns a change whose texts are cut to a bounded length.
v1::Change MakeChange(int64_t step, std::string_view name, std::string_view before,
                      std::string_view after);

// Appends `newer` to `history`, and drops the oldest beyond kMostChangesInRun.
void AppendChanges(const Changes& newer, Changes& history);

// Returns "global_batch from 64 to 128; ...".
std::string DescribeChanges(const Changes& changes);

}  // namespace lockstep
