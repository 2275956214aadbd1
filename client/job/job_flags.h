#pragma once

#include <string>
#include <vector>

#include <CLI/CLI.hpp>

#include "client/job/job_file.h"

// The part of a command line that describes a job. Each target must outlive `app`.
namespace lockstep::client {

// Adds what `run` and `submit` share: the job file or script, --set, torchrun's flags, --snapshots,
// and the flags that say where the job starts from, such as --fresh.
void AddJobFlags(CLI::App& app, JobOptions& job, bool& fresh);

// Adds --set, each use of which appends to `overrides`.
void AddSetFlag(CLI::App& app, std::vector<std::string>& overrides);

// Finds the words of a `run` or `submit` command line that are meant for the job's command, which
// CLI11 must not see. Copies them to `job_arguments`, and returns how many words are left to parse.
// `app` is the whole program's parser, and `words` begins with the program's name.
int SplitOffJobArguments(const CLI::App& app, const std::vector<std::string>& words,
                         std::vector<std::string>& job_arguments);

}  // namespace lockstep::client
