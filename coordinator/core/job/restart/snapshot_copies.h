#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <vector>

#include "coordinator/core/node.h"
#include "lockstep/v1/snapshot.pb.h"

namespace lockstep::coordinator {

// SnapshotCopies says where the shards of one job's snapshots can be had at one moment. It is made
// from the reports of the workers that are connected, and does not change.
class SnapshotCopies {
 public:
  using Workers = std::vector<WorkerId>;

  // Leaves out the snapshots whose id is less than `first_id`.
  SnapshotCopies(const std::map<WorkerId, v1::SnapshotReport>& reports, const Nodes& nodes,
                 int64_t first_id);

  // These return the workers that have a shard in memory, and those that can read it from the
  // checkpoint folder. That folder need not be the same on all nodes.
  const Workers& Holders(int64_t id, int rank) const { return Find(id, rank).holders; }
  const Workers& Readers(int64_t id, int rank) const { return Find(id, rank).readers; }

  // These return the snapshot if each of its shards is in memory, or is stored.
  std::optional<v1::Snapshot> WholeInMemory(int64_t id) const;
  std::optional<v1::Snapshot> WholeInStorage(int64_t id) const;
  // Returns the newest snapshot of which each shard is in one place or the other.
  std::optional<v1::Snapshot> NewestWhole() const;

 private:
  struct Places {
    Workers holders;
    Workers readers;
  };
  struct Entry {
    v1::Snapshot snapshot;
    std::map<int, Places> ranks;
  };

  void Add(const WorkerId& worker, const v1::Shards& shards, Workers Places::* list);
  const Places& Find(int64_t id, int rank) const;
  std::optional<v1::Snapshot> WholeIn(int64_t id, Workers Places::* list) const;

  std::map<int64_t, Entry> snapshots_;
  Places nowhere_;
};

}  // namespace lockstep::coordinator
