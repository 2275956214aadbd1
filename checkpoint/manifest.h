#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "common/base/text.h"

namespace lockstep::checkpoint {

// Raise it when an older reader would misread a checkpoint, and keep reading every older one.
inline constexpr int kFormatVersion = 1;

// Maps the name of a model's tensor to that of an earlier one whose memory it shares.
using Ties = std::map<std::string, std::string>;

// Which job wrote a checkpoint, and when. See v1::Provenance.
struct Provenance {
  double start_time = 0;
  double save_time = 0;
  int64_t total_steps = 0;
  std::string env_hash;
  std::string init_from;
};

// A checkpoint's manifest.json. docs/checkpoints.md describes the format.
struct Manifest {
  struct File {
    uint64_t size = 0;
    std::string xxh128;
  };

  // See v1::Position.
  int64_t epoch = 0;
  int64_t step = 0;
  bool closed = false;
  // What a job must agree with to resume from here.
  JobFingerprint definition;
  std::set<std::string> tags;
  std::map<std::string, File> files;
  // The first release recorded neither of these.
  Ties ties;
  std::optional<Provenance> provenance;
};

std::string EncodeManifest(const Manifest& manifest);

// DataLoss if the text is damaged; Unimplemented if its format is newer than this build's.
absl::StatusOr<Manifest> DecodeManifest(std::string_view text);

}  // namespace lockstep::checkpoint
