#pragma once

#include "lockstep/v1/trainer.pb.h"

// What engine::Beat() and its kin have been told.
namespace lockstep::link {

v1::Pulse ReadPulse();
v1::Timeline ReadTimeline(int most_spans);

}  // namespace lockstep::link
