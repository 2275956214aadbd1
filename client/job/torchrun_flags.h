#pragma once

#include <CLI/CLI.hpp>

#include "client/job/job_file.h"

// Gives `run` and `submit` the flags of torchrun, so that a torchrun command line works unchanged.
namespace lockstep::client {

// `job` must outlive `command`.
void AddTorchrunFlags(CLI::App& command, JobOptions& job);

// These return whether a flag, or its PET_ variable, says that the job is no job file.
bool NamesJobKind(const CLI::Option& option);
bool EnvironmentNamesJobKind();

}  // namespace lockstep::client
