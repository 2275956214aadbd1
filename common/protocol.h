#pragma once

#include <cstdint>
#include <string>

#include <absl/random/random.h>
#include <absl/strings/str_format.h>
#include <absl/time/time.h>

// What the programs agree on outside proto/.
namespace lockstep {

// Raised when workers, trainers and the coordinator of different builds can no longer talk.
inline constexpr int kProtocolVersion = 1;

inline constexpr char kDefaultCoordinator[] = "127.0.0.1:7411";
inline constexpr char kBuiltinTrainer[] = "lockstep-trainer";

// A trainer's environment.
inline constexpr char kCoordinatorVariable[] = "LOCKSTEP_COORDINATOR";
inline constexpr char kJobVariable[] = "LOCKSTEP_JOB";
inline constexpr char kTrainerVariable[] = "LOCKSTEP_TRAINER";
inline constexpr char kDeviceVariable[] = "LOCKSTEP_DEVICE";    // "cpu" or "cuda:INDEX"
inline constexpr char kAddressVariable[] = "LOCKSTEP_ADDRESS";  // Where its peers reach it.
inline constexpr char kSpecVariable[] = "LOCKSTEP_JOB_SPEC";    // JSON; built-in trainer only.
// A folder on the node that the job's trainers there share.
inline constexpr char kScratchVariable[] = "LOCKSTEP_SCRATCH";
inline constexpr char kCheckpointVariable[] = "LOCKSTEP_CHECKPOINT_DIR";

inline double UnixSeconds(absl::Time time) {
  return absl::ToDoubleSeconds(time - absl::UnixEpoch());
}

// Twelve random hexadecimal digits.
inline std::string RandomToken() {
  absl::BitGen random;
  return absl::StrFormat("%012x", absl::Uniform<uint64_t>(random) >> 16U);
}

}  // namespace lockstep
