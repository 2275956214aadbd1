#include "common/job/assignment.h"

#include <absl/log/check.h>
#include <absl/strings/str_cat.h>
#include <google/protobuf/util/json_util.h>

#include "common/job/torchrun_settings.h"
#include "common/net/protocol.h"

namespace lockstep {

v1::Assignment AssignmentFromSpec(const v1::JobSpec& spec) {
  v1::Assignment assignment;
  assignment.set_snapshots(spec.snapshots());
  assignment.set_working_dir(spec.working_dir());
  *assignment.mutable_command() = spec.command();
  if (spec.has_logs()) *assignment.mutable_logs() = spec.logs();
  if (spec.has_torchrun()) *assignment.mutable_torchrun() = spec.torchrun();
  auto& environment = *assignment.mutable_environment();
  environment = spec.env();
  environment[kCheckpointVariable] = spec.checkpoint().dir();
  if (!spec.resume_from().empty()) environment[kResumeFromVariable] = spec.resume_from();
  if (spec.command().empty()) {
    assignment.add_command(kBuiltinTrainer);
    assignment.add_command("train");
    CHECK_OK(google::protobuf::util::MessageToJsonString(spec, &environment[kSpecVariable]));
  }
  return assignment;
}

void AddGroupSettings(const v1::JobSpec& spec, int64_t restarts, v1::Assignment& assignment) {
  const auto either = [](const std::string& given, const std::string& usual) {
    return given.empty() ? usual : given;
  };
  const v1::TorchrunSpec& torchrun = spec.torchrun();
  auto& environment = *assignment.mutable_environment();
  environment["ROLE_NAME"] = either(torchrun.role(), "default");
  environment["TORCHELASTIC_RUN_ID"] = either(torchrun.rdzv_id(), assignment.job());
  environment["TORCHELASTIC_RESTART_COUNT"] = absl::StrCat(restarts);
  environment["TORCHELASTIC_MAX_RESTARTS"] = absl::StrCat(spec.workers().max_restarts());
  // Rank 0 hosts the store, so that a new group finds nothing of the last one's.
  environment["TORCHELASTIC_USE_AGENT_STORE"] = "False";
  environment["TORCHELASTIC_SIGNALS_TO_HANDLE"] =
      either(torchrun.signals_to_handle(), kDefaultSignals);
  if (assignment.hosts_store()) assignment.set_master_port(torchrun.master_port());
  if (restarts > 0) assignment.mutable_command()->MergeFrom(spec.restart_args());
}

}  // namespace lockstep
