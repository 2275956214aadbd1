#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "common/base/text.h"
#include "common/job/changes.h"
#include "common/job/fingerprint.h"
#include "lockstep/v1/trainer.pb.h"

namespace lockstep::checkpoint {

// Raise this when an older reader would misread a checkpoint, and keep reading every older version.
// Version 2 has added `origin`, and a checkpoint without one is still written as version 1.
inline constexpr int kFormatVersion = 2;

// Ties maps the name of a model's tensor to that of an earlier tensor whose memory it shares.
using Ties = std::map<std::string, std::string>;

// A Provenance says which job wrote a checkpoint, and when. v1::Provenance describes the fields.
struct Provenance {
  double start_time = 0;
  double save_time = 0;
  int64_t total_steps = 0;
  std::string env_hash;
  std::string init_from;
};

// A Manifest is the contents of a checkpoint's manifest.json, which docs/checkpoints.md describes.
struct Manifest {
  struct File {
    uint64_t size = 0;
    std::string xxh128;
  };

  // These three are the state's v1::Position.
  int64_t epoch = 0;
  int64_t step = 0;
  bool closed = false;
  // A job must have the same fingerprint to resume from this checkpoint.
  JobFingerprint definition;
  std::set<std::string> tags;
  std::map<std::string, File> files;
  // The first release recorded neither of these.
  Ties ties;
  std::optional<Provenance> provenance;
  // These are empty unless the run has resumed with other settings.
  v1::Origin origin;
  Changes changes;
};

std::string EncodeManifest(const Manifest& manifest);

// Returns DataLoss if the text is damaged, and Unimplemented if its format is newer than this
// build's.
absl::StatusOr<Manifest> DecodeManifest(std::string_view text);

}  // namespace lockstep::checkpoint
