#pragma once

#include <cstdint>
#include <functional>
#include <string>

#include <absl/time/time.h>

#include "lockstep/v1/trainer.pb.h"

// Records what the training thread is doing. The heartbeats carry that to the coordinator, which
// takes a trainer to hang if it stops beginning things, and `lockstep profile` shows it.
//
// A process has one record, since it is one trainer. All these functions are thread-safe.
namespace lockstep::engine {

// Says that the training thread begins `activity`. This counts as progress.
void BeginActivity(v1::Activity activity);
// Says that the activities that follow belong to this step.
void NoteStep(int64_t step);
// Says that the device went on computing for this long into the present activity, which the
// timeline therefore begins later.
void NoteDeviceLag(absl::Duration lag);
// Gives this trainer's micro-batches in a whole step, and its speed over the median member's.
void NoteShare(int64_t micro_batches, double speed);
// Starts the timeline anew, as each generation has its own.
void ClearTimeline();

// Lets the training thread stand still for `timeout` seconds, or for any time if that is 0, until
// it calls the result. On any other thread it does nothing.
[[nodiscard]] std::function<void()> BeginLongTask(std::string name, double timeout);

// Has `print` called, on another thread, before the trainer is removed as hung.
void OfferStacks(void (*print)());

// The connection to the coordinator reads the record through these.
v1::Pulse ReadHeartbeat();
v1::Timeline ReadTimeline(int most_spans);
// Prints the stacks, unless it has done so since the training thread last made progress.
void PrintStacks();

}  // namespace lockstep::engine
