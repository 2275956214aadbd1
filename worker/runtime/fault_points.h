#pragma once

#include <string_view>

// A fault point is a named place in the trainer at which a test can kill, freeze or delay it. The
// start of each v1::Activity is one, under the enumerator's name. The others are listed here.
namespace lockstep {

// In a sum in shared memory, the peers lack only this trainer's slice.
inline constexpr std::string_view kSummingFaultPoint = "SUMMING";

// Calls the handler on this thread. Outside the tests there is none, and this does nothing.
void ReachFaultPoint(std::string_view name);

void SetFaultHandler(void (*handler)(std::string_view name));

}  // namespace lockstep
