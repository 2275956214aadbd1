#pragma once

#include <string_view>

#include <absl/status/status.h>

#include "common/job/fingerprint.h"
#include "lockstep/v1/trainer.pb.h"
#include "worker/replica/restore.h"

// Decides whether a job may go on from the checkpoint that it has found, and what that changes.
namespace lockstep::engine {

// This ends the message of an error that a checkpoint in the job's own folder causes.
inline constexpr char kWayOut[] =
    "; pass --fresh to start over beside it, or set another checkpoint.dir";

// Returns the part of a path by which two jobs' sources are compared, as folders may be moved.
std::string_view LastPartOf(std::string_view path);

// Completes `restoration`, which has a checkpoint and says where that comes from.
absl::Status Accept(const v1::Restore& order, const JobFingerprint& fingerprint,
                    const JobPlan& given_plan, Restoration& restoration);

}  // namespace lockstep::engine
