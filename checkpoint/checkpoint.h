#pragma once

#include <map>
#include <memory>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/storage.h"

// This file writes and reads one checkpoint: a folder with a safetensors file for each part of the
// state, the program's own files, and a manifest with their checksums. store.h manages the folder
// that holds a job's checkpoints.
namespace lockstep::checkpoint {

// Parts holds a state's tensors by part. Each part becomes the file PART.safetensors.
using Parts = std::map<std::string, std::vector<TensorView>>;
inline constexpr char kModelPart[] = "model";
inline constexpr char kModelFile[] = "model.safetensors";
inline constexpr char kManifestFile[] = "manifest.json";

// Returns the name of a part's file.
std::string FileOf(const std::string& part);

// Returns the name of the part that holds the model as it was when the program gave the tag. A
// checkpoint has that part only if the model has changed since.
inline std::string TaggedModelPart(const std::string& tag) { return "model-at-" + tag; }

// Extras holds the contents of the program's own files, by name. Each becomes files/NAME.
using Extras = std::map<std::string, std::string_view>;

// Returns the checksum of model.safetensors, which identifies the bits of a checkpoint's model.
std::string WeightsHash(const Manifest& manifest);

// A Snapshot is a copy of a state in the CPU's memory, which training no longer touches.
struct Snapshot {
  Parts parts;
  Extras extras;
  std::set<std::string> tags;
  Ties ties;
  // The owner keeps alive the bytes that `parts` and `extras` view.
  std::shared_ptr<const void> owner;
};

// A Checkpoint has been read, and its checksums verified.
struct Checkpoint {
  std::string path;
  Manifest manifest;
  // `files` owns the contents by file name, and `parts` and `extras` are views into them.
  std::map<std::string, Blob> files;
  Parts parts;
  Extras extras;
};

// Writes a checkpoint into its own `folder`, with the manifest last. Fills in `manifest.files`.
absl::Status WriteFolder(const Storage& storage, const std::string& folder, Manifest& manifest,
                         const Parts& parts, const Extras& extras, const Progress& progress);

// Reads and verifies the checkpoint whose own folder is `path`.
absl::StatusOr<Checkpoint> Read(const std::string& path, const Progress& progress = IgnoreProgress);
absl::StatusOr<Manifest> ReadManifest(const std::string& path);

// Returns whether an error of Read() shows the checkpoint to be damaged, and not just out of reach
// or of a newer format.
bool IsDamage(const absl::Status& error);

}  // namespace lockstep::checkpoint
