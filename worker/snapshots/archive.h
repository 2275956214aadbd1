#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "checkpoint/storage.h"
#include "worker/snapshots/messages.pb.h"
#include "worker/snapshots/shelf.h"

namespace lockstep::snapshots {

// An Archive is the folder in which one series of snapshots is stored:
//
//   ID/rankR-TOKEN/manifest.json      the shards that one worker has written, from rank R on
//   ID/rankR-TOKEN/PART.safetensors   one of their parts
//
// Workers therefore never write the same file, whether or not their nodes share the folder. The
// methods block, and are thread-safe.
class Archive {
 public:
  explicit Archive(std::string folder) : folder_(std::move(folder)) {}

  // Returns an entry for each snapshot's folder, with the shards that were written to the end.
  // FailedPrecondition means that one is of a later release's format.
  absl::StatusOr<std::vector<v1::Shards>> List() const;
  // Leaves nothing of `bundle` behind on failure.
  absl::Status Write(const Bundle& bundle) const;
  // Puts the shards on `shelf`. DataLoss or NotFound means that another try is of no use.
  absl::Status Read(const v1::Shards& shards, Shelf& shelf) const;
  absl::Status Erase(int64_t snapshot) const;

 private:
  using Manifests = std::map<std::string, Manifest>;

  std::string FolderOf(int64_t snapshot) const;
  // Returns the readable manifests of a snapshot, by the path of their folder.
  absl::StatusOr<Manifests> ReadManifests(const checkpoint::Storage& storage,
                                          int64_t snapshot) const;

  std::string folder_;
};

}  // namespace lockstep::snapshots
