#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "checkpoint/checkpoint.h"
#include "checkpoint/manifest.h"
#include "checkpoint/storage.h"

namespace lockstep::checkpoint {

// A FolderName is the name of one checkpoint's own folder, such as "run1-step00000200-LEASE".
struct FolderName {
  // Returns nothing unless `name` is exactly what ToString() would give, and has no slash.
  static std::optional<FolderName> Parse(std::string_view name);
  std::string ToString() const;
  bool IsOfJob(const std::string& job) const { return lease.starts_with(job + "."); }

  // The run counts the fresh starts in a job's checkpoint folder, from 1.
  int64_t run = 0;
  int64_t step = 0;
  // The coordinator granted this lease for the one checkpoint, so no two writers share a folder.
  std::string lease;
};

// Returns whether `path` is the folder of a checkpoint that was committed and marked.
absl::StatusOr<bool> IsMarked(const std::string& path);

// Manages a job's checkpoint folder. A checkpoint is written, then committed by the coordinator,
// and then marked. Only marked checkpoints are listed, so a writer can die or lose its lease at any
// moment. A Store holds no state but the folder's name and `progress`, and is thread-safe.
class Store {
 public:
  // An Entry is a marked checkpoint. Its manifest is an error if it cannot be read.
  struct Entry {
    FolderName name;
    absl::StatusOr<Manifest> manifest;
  };

  // This is the outcome of a search for the newest checkpoint that can be read.
  struct Newest {
    Checkpoint checkpoint;
    // The history lists the run's checkpoints up to `checkpoint`, oldest first. It leaves out those
    // whose manifest cannot be read.
    std::vector<Entry> history;
    // There is a warning for each newer checkpoint, which is damaged.
    std::vector<std::string> warnings;
  };

  explicit Store(std::string dir, Progress progress = IgnoreProgress)
      : dir_(std::move(dir)), progress_(std::move(progress)) {}

  // Fails if no checkpoint could be written.
  absl::Status Prepare() const;
  // Writes and syncs a checkpoint, filling in `manifest.files`. Leaves nothing behind on failure.
  absl::Status Write(const FolderName& name, Manifest& manifest, const Parts& parts,
                     const Extras& extras = {}) const;
  // Marks a committed checkpoint as readable. It is safe to repeat.
  absl::Status Mark(const std::string& folder) const;
  // Removes whatever was written under `lease`, if anything.
  absl::Status Prune(std::string_view lease) const;
  // Removes what dead writers have left: the unmarked folders of `marked`'s run with an earlier
  // step. None of them can still be committed, as a job never goes back behind a marked checkpoint.
  absl::Status Sweep(const FolderName& marked) const;

  // Returns the marked checkpoints, oldest first: by run, and then by position. A folder that does
  // not exist holds none.
  absl::StatusOr<std::vector<Entry>> List() const;

  // Returns the names of all checkpoints, marked or not, in any order.
  absl::StatusOr<std::vector<FolderName>> Folders() const;
  std::string PathOf(const FolderName& name) const { return Within(dir_, name.ToString()); }

  // Reads the newest undamaged checkpoint of `run`. Returns NotFound if the run has no checkpoint,
  // and DataLoss if all of its checkpoints are damaged.
  absl::StatusOr<Newest> ReadNewest(int64_t run) const;
  // Does the same among the checkpoints that are `wanted`.
  absl::StatusOr<Newest> ReadNewest(absl::FunctionRef<bool(const FolderName&)> wanted) const;

 private:
  std::string dir_;
  Progress progress_;
};

}  // namespace lockstep::checkpoint
