#pragma once

#include "lockstep/v1/trainer.pb.h"

namespace lockstep::link {

// What engine::Beat() has last been told, and how often it has been called.
v1::Pulse ReadPulse();

}  // namespace lockstep::link
