#pragma once

#include <cstdint>
#include <map>
#include <set>
#include <string>
#include <vector>

#include <absl/status/statusor.h>
#include <absl/synchronization/mutex.h>

#include "lockstep/v1/snapshot_service.pb.h"
#include "worker/snapshots/part.h"

namespace lockstep::snapshots {

// A Bundle is some shards of one snapshot with all their parts, which it keeps in memory.
struct Bundle {
  std::vector<v1::Shard> shards;
  std::map<std::string, SharedPart> parts;
};

// A Shelf holds one job's shards in this worker's memory. A shard counts only once all of its parts
// are there, in whichever order they come. The class is thread-safe.
class Shelf {
 public:
  // Returns true to the first caller for each part of a snapshot, who is then to add that part.
  bool Claim(int64_t snapshot, const std::string& name);
  // Returns the file of a dropped part like this one to write over, or an invalid descriptor.
  // Memory that has been used takes a copy several times as fast as new memory.
  Descriptor TakeSpare(const std::string& name);
  void AddPart(int64_t snapshot, const std::string& name, Part part);
  void AddShard(const v1::Shard& shard);
  void Drop(int64_t snapshot);

  // Returns NotFound unless each of the shards is whole.
  absl::StatusOr<Bundle> Get(const v1::Shards& shards) const;
  std::vector<std::string> PartNames(int64_t snapshot) const;
  // Returns an entry for each snapshot of which anything is here, with its whole shards.
  std::vector<v1::Shards> List() const;

 private:
  struct Entry {
    bool IsWhole(const v1::Shard& shard) const;

    std::map<int, v1::Shard> shards;
    std::map<std::string, SharedPart> parts;
    std::set<std::string> claimed;
  };

  mutable absl::Mutex mutex_;
  std::map<int64_t, Entry> snapshots_ ABSL_GUARDED_BY(mutex_);
  // These are from the snapshot that was dropped last, whose place the next one takes.
  std::multimap<std::string, Descriptor> spares_ ABSL_GUARDED_BY(mutex_);
};

}  // namespace lockstep::snapshots
