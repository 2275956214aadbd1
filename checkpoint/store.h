#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "checkpoint/manifest.h"
#include "checkpoint/safetensors.h"
#include "checkpoint/storage.h"

namespace lockstep::checkpoint {

// A state's tensors by part. Each part becomes the file PART.safetensors.
using Parts = std::map<std::string, std::vector<TensorView>>;
inline constexpr char kModelPart[] = "model";
inline constexpr char kModelFile[] = "model.safetensors";
std::string FileOf(const std::string& part);

// The part with the model as it was when the program gave the tag, if it has changed since.
inline std::string TaggedModelPart(const std::string& tag) { return "model-at-" + tag; }

// The contents of the program's own files, by name. Each becomes files/NAME.
using Extras = std::map<std::string, std::string_view>;

// Identifies the bits of a checkpoint's model: it is the checksum of model.safetensors.
std::string WeightsHash(const Manifest& manifest);

// A copy of a state in the CPU's memory, which training no longer touches.
struct Snapshot {
  Parts parts;
  Extras extras;
  std::set<std::string> tags;
  Ties ties;
  // Keeps the bytes that `parts` and `extras` view.
  std::shared_ptr<const void> owner;
};

// The name of one checkpoint's folder: "run1-step00000200-LEASE".
struct FolderName {
  static std::optional<FolderName> Parse(std::string_view name);
  std::string ToString() const;
  bool IsOfJob(const std::string& job) const { return lease.starts_with(job + "."); }

  // Counts the fresh starts in a job's folder, from 1.
  int64_t run = 0;
  int64_t step = 0;
  // The coordinator's lease, which no two writers share.
  std::string lease;
};

// A checkpoint whose checksums have been verified.
struct Checkpoint {
  std::string path;
  Manifest manifest;
  // The files by name, and views into them.
  std::map<std::string, Blob> files;
  Parts parts;
  Extras extras;
};

// Reads the checkpoint whose own folder is `path`.
absl::StatusOr<Checkpoint> Read(const std::string& path, const Progress& progress = IgnoreProgress);
absl::StatusOr<Manifest> ReadManifest(const std::string& path);

// Whether an error of that shows the checkpoint to be damaged, and not just out of reach or of a
// newer format.
bool IsDamage(const absl::Status& error);

// Whether `path` is the folder of a checkpoint that was committed and marked.
absl::StatusOr<bool> IsMarked(const std::string& path);

// A job's checkpoint folder. A checkpoint is written, then committed by the coordinator, then
// marked. Only marked ones are listed, so a writer can die or lose its lease at any moment.
class Store {
 public:
  // A marked checkpoint. Its manifest is an error if it cannot be read.
  struct Entry {
    FolderName name;
    absl::StatusOr<Manifest> manifest;
  };

  // The outcome of a search for the newest checkpoint that can be read.
  struct Newest {
    Checkpoint checkpoint;
    // The run's checkpoints up to that one, oldest first, without those that have no manifest.
    std::vector<Entry> history;
    // A line for each newer one, which is damaged.
    std::vector<std::string> warnings;
  };

  explicit Store(std::string dir, Progress progress = IgnoreProgress)
      : dir_(std::move(dir)), progress_(std::move(progress)) {}

  // Fails if no checkpoint could be written.
  absl::Status Prepare() const;
  // Writes and syncs a checkpoint, filling in `manifest.files`. Leaves nothing behind on failure.
  absl::Status Write(const FolderName& name, Manifest& manifest, const Parts& parts,
                     const Extras& extras = {}) const;
  absl::Status Mark(const std::string& folder) const;
  // Removes whatever was written under `lease`, if anything.
  absl::Status Prune(std::string_view lease) const;
  // Removes what dead writers have left: the unmarked folders of `marked`'s run with an earlier
  // step. None of them can be committed any more, as the job never goes back behind a marked one.
  absl::Status Sweep(const FolderName& marked) const;

  // Oldest first, by run and then by position. A folder that does not exist holds none.
  absl::StatusOr<std::vector<Entry>> List() const;

  // The names alone, marked or not, and in any order.
  absl::StatusOr<std::vector<FolderName>> Folders() const;
  std::string PathOf(const FolderName& name) const { return Within(dir_, name.ToString()); }

  // NotFound if `run` has no checkpoint, and DataLoss if all that it has are damaged.
  absl::StatusOr<Newest> ReadNewest(int64_t run) const;
  // The same among the checkpoints that are `wanted`.
  absl::StatusOr<Newest> ReadNewest(absl::FunctionRef<bool(const FolderName&)> wanted) const;

 private:
  std::string dir_;
  Progress progress_;
};

}  // namespace lockstep::checkpoint
