#pragma once

#include <functional>
#include <string>

#include "lockstep/v1/trainer.pb.h"

namespace lockstep::engine {

// Lets the training thread stand still for `timeout` seconds, or for any time if that is 0, until
// it calls the result. On any other thread it does nothing.
[[nodiscard]] std::function<void()> BeginLongTask(std::string name, double timeout);

// Has `print` called, on another thread, before the trainer is removed as hung.
void OfferStacks(void (*print)());

}  // namespace lockstep::engine

// What engine::Beat() and its kin have been told.
namespace lockstep::engine {

v1::Pulse ReadPulse();
v1::Timeline ReadTimeline(int most_spans);
// Prints the stacks that the pulse offers, if any.
void PrintStacks();

}  // namespace lockstep::engine
