#include "client/commands/checkpoint_source.h"

#include <filesystem>

#include <absl/strings/strip.h>

#include "checkpoint/store.h"
#include "client/cluster/client.h"
#include "client/job/job_file.h"
#include "common/base/status.h"
#include "common/net/protocol.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<std::string> FindLocation(const Arguments& arguments) {
  std::error_code ignored;
  if (IsS3(arguments.job) || fs::is_directory(arguments.job, ignored)) return arguments.job;
  const fs::path source = arguments.job;
  if (fs::exists(source, ignored) || source.extension() == ".yaml" ||
      source.extension() == ".yml") {
    ASSIGN_OR_RETURN(const v1::JobSpec spec, LoadJob(arguments, Destination::kHere));
    return spec.checkpoint().dir();
  }
  if (source.has_parent_path()) {
    return absl::NotFoundError(arguments.job +
                               " does not exist; give a job, a job file or a checkpoint folder");
  }
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments));
  const auto status = client->Status(arguments.job, /*brief=*/true);
  RETURN_IF_ERROR(WithContext(status.status(), arguments.job + " is no file or folder"));
  if (status->jobs().empty() || !status->jobs(0).has_checkpoint()) {
    return absl::NotFoundError("the job " + arguments.job + " has no checkpoint yet");
  }
  // Another job may since have used the same folder, so this job's own is named exactly.
  const v1::JobStatus& job = status->jobs(0);
  if (!IsS3(job.checkpoint()) && !fs::exists(job.checkpoint(), ignored)) {
    return absl::NotFoundError(absl::StrCat("this machine does not have ", job.checkpoint(),
                                            ", which was last seen on node ",
                                            job.checkpoint_node()));
  }
  return job.checkpoint();
}

}  // namespace

absl::StatusOr<CheckpointSource> FindCheckpoints(const Arguments& arguments) {
  ASSIGN_OR_RETURN(const std::string location, FindLocation(arguments));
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
