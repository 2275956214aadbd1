#pragma once

#include <string>

#include "worker/runtime/undo.h"

// These end a job or a trainer that cannot go on.
namespace lockstep::engine {

// Tells the coordinator that the whole job has failed, and throws lockstep::Error. It is for faults
// that another trainer would meet too, such as a mistake in the user's program.
[[noreturn]] void FailJob(const std::string& message);

// Makes FailJob() on this thread only throw, for code whose caller decides what an error means.
[[nodiscard]] Undo SuppressFailureReports();

// Ends the process without running destructors, as other threads may be using the objects.
[[noreturn]] void ExitAtOnce(int status);

}  // namespace lockstep::engine
