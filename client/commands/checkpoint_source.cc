#include "client/commands/checkpoint_source.h"

#include <filesystem>

#include <absl/strings/strip.h>

#include "checkpoint/store.h"
#include "client/job/job_flags.h"
#include "common/base/status.h"
#include "common/net/protocol.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::string> FindLocation(const CheckpointSourceOptions& options,
                                         const ConnectionOptions& connection) {
  std::error_code ignored;
  if (IsS3(options.name) || fs::is_directory(options.name, ignored)) return options.name;
  const fs::path source = options.name;
  if (fs::exists(source, ignored) || source.extension() == ".yaml" ||
      source.extension() == ".yml") {
    const JobOptions job{.target = options.name, .overrides = options.overrides};
    ASSIGN_OR_RETURN(const v1::JobSpec spec, LoadJob(job, /*arguments=*/{}, Destination::kHere));
    return spec.checkpoint().dir();
  }
  if (source.has_parent_path()) {
    return absl::NotFoundError(options.name +
                               " does not exist; give a job, a job file or a checkpoint folder");
  }
  ASSIGN_OR_RETURN(const auto client, Client::Open(connection));
  const auto status = client->GetStatus(options.name, /*brief=*/true);
  RETURN_IF_ERROR(WithContext(status.status(), options.name + " is no file or folder"));
  if (status->jobs().empty() || !status->jobs(0).has_checkpoint()) {
    return absl::NotFoundError("the job " + options.name + " has no checkpoint yet");
  }
  // Another job may since have used the same folder, so this returns the job's own checkpoint and
  // not the folder.
  const v1::JobStatus& job = status->jobs(0);
  if (!IsS3(job.checkpoint()) && !fs::exists(job.checkpoint(), ignored)) {
    return absl::NotFoundError(absl::StrCat("this machine does not have ", job.checkpoint(),
                                            ", which was last seen on node ",
                                            job.checkpoint_node()));
  }
  return job.checkpoint();
}

}  // namespace

void AddCheckpointSourceFlags(CLI::App& app, CheckpointSourceOptions& source) {
  app.add_option("source", source.name,
                 "A job's id or name, a job file, a script, or a checkpoint folder")
      ->required();
  AddSetFlag(app, source.overrides);
}

absl::StatusOr<CheckpointSource> FindCheckpoints(const CheckpointSourceOptions& options,
                                                 const ConnectionOptions& connection) {
  ASSIGN_OR_RETURN(const std::string location, FindLocation(options, connection));
  ASSIGN_OR_RETURN(const bool is_checkpoint, checkpoint::IsMarked(location));
  if (!is_checkpoint) return CheckpointSource{location};
  std::error_code ignored;
  const std::string own = IsS3(location) ? std::string(absl::StripSuffix(location, "/"))
                                         : fs::canonical(location, ignored).string();
  const size_t slash = own.rfind('/');
  CheckpointSource source{own.substr(0, slash), location};
  if (const auto name = checkpoint::FolderName::Parse(own.substr(slash + 1)))
    source.run = name->run;
  return source;
}

}  // namespace lockstep::client
