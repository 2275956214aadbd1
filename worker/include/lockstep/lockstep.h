#pragma once

// Lockstep's whole C++ API. Names follow libtorch's style, since they stand beside its own.

#include "lockstep/data.h"        // IWYU pragma: export
#include "lockstep/optimizers.h"  // IWYU pragma: export
#include "lockstep/process.h"     // IWYU pragma: export
#include "lockstep/run.h"         // IWYU pragma: export
#include "lockstep/stateful.h"    // IWYU pragma: export
