#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include <absl/random/random.h>
#include <absl/strings/str_format.h>
#include <absl/time/time.h>

// This file holds what the programs agree on outside proto/: versions, defaults and variables.
namespace lockstep {

// Raise this when workers, trainers and the coordinator of different builds can no longer talk.
inline constexpr int kProtocolVersion = 1;
inline constexpr char kProtocolHeader[] = "lockstep-protocol";
// Raise this when trainers of different builds can no longer share a process group: when a
// collective, a bucket's layout or the state transfer changes. The first release has version 0.
inline constexpr int kExchangeVersion = 1;

inline constexpr int kDefaultPort = 7411;
inline constexpr char kDefaultCoordinator[] = "127.0.0.1:7411";
inline constexpr char kBuiltinTrainer[] = "lockstep-trainer";

// Any program accepts these environment variables in place of flags.
inline constexpr char kCredentialsVariable[] = "LOCKSTEP_CREDENTIALS";
inline constexpr char kTokenVariable[] = "LOCKSTEP_TOKEN";

// A trainer finds these variables in its environment.
inline constexpr char kCoordinatorVariable[] = "LOCKSTEP_COORDINATOR";
inline constexpr char kJobVariable[] = "LOCKSTEP_JOB";
inline constexpr char kTrainerVariable[] = "LOCKSTEP_TRAINER";
// The device is "cpu" or "cuda:INDEX".
inline constexpr char kDeviceVariable[] = "LOCKSTEP_DEVICE";
// The trainer's peers reach it at this address.
inline constexpr char kAddressVariable[] = "LOCKSTEP_ADDRESS";
// Only the built-in trainer gets the job's spec, as JSON.
inline constexpr char kSpecVariable[] = "LOCKSTEP_JOB_SPEC";
// The job's trainers on one node share this folder.
inline constexpr char kScratchVariable[] = "LOCKSTEP_SCRATCH";
inline constexpr char kCheckpointVariable[] = "LOCKSTEP_CHECKPOINT_DIR";
// This is the job's workers.max as it was submitted, so scaling the job does not change it.
inline constexpr char kMaxTrainersVariable[] = "LOCKSTEP_MAX_TRAINERS";
// This is 1 if the job begins a new run, whatever checkpoints its folder has.
inline constexpr char kFreshVariable[] = "LOCKSTEP_FRESH";
// This holds the job's resume_from. The user sets it, and the next, for a program without a worker.
inline constexpr char kResumeFromVariable[] = "LOCKSTEP_RESUME_FROM";
inline constexpr char kAllowChangesVariable[] = "LOCKSTEP_ALLOW_CHANGES";
// A torchrun script reaches its worker's keeper of snapshots at this abstract socket.
inline constexpr char kSnapshotSocketVariable[] = "LOCKSTEP_SNAPSHOT_SOCKET";

// With the value 0, a worker starts every process anew, and not as a fork of a template.
inline constexpr char kWarmStartVariable[] = "LOCKSTEP_WARM_START";

// Returns whether a checkpoint folder is in object storage.
inline bool IsS3(std::string_view location) { return location.starts_with("s3://"); }

inline absl::Time FromUnixSeconds(double seconds) {
  return absl::UnixEpoch() + absl::Seconds(seconds);
}

inline double UnixSeconds(absl::Time time) {
  return absl::ToDoubleSeconds(time - absl::UnixEpoch());
}

// Returns twelve random hexadecimal digits, for ids. Secrets come from MakeSecret().
inline std::string RandomToken() {
  absl::BitGen random;
  return absl::StrFormat("%012x", absl::Uniform<uint64_t>(random) >> 16U);
}

}  // namespace lockstep
