#pragma once

#include <string>
#include <string_view>

#include <absl/status/status.h>
#include <absl/strings/str_cat.h>
#include <google/protobuf/map.h>

#include "common/base/text.h"
#include "common/job/fingerprint.h"
#include "worker/data/sampler.h"

// Writing and restoring checkpoints must agree on which job a checkpoint, or their folder, is of.
namespace lockstep::engine {

// A checkpoint's fingerprint has this entry unless its run's shuffle is stored. A release that does
// not know the version therefore takes the checkpoint for another job's.
inline constexpr char kShuffleEntry[] = "the shuffle's version";

// Returns the trainer's fingerprint, with what the coordinator and the run add to it.
inline JobFingerprint CheckpointFingerprint(
    JobFingerprint fingerprint, const google::protobuf::Map<std::string, std::string>& added,
    int shuffle_version) {
  fingerprint.insert(added.begin(), added.end());
  if (shuffle_version != kStoredShuffle) fingerprint[kShuffleEntry] = absl::StrCat(shuffle_version);
  return fingerprint;
}

// Returns the error for a job whose checkpoint folder `user` has.
inline absl::Status FolderInUse(std::string_view dir, std::string_view user) {
  return absl::FailedPreconditionError(
      absl::StrCat(user, " is still using the checkpoint folder ", dir,
                   "; stop it, or give this job another name or checkpoint.dir"));
}

}  // namespace lockstep::engine
