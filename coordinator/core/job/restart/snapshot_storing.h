#pragma once

#include <cstdint>
#include <optional>

#include <absl/time/time.h>

#include "coordinator/core/job/restart/snapshot_round.h"
#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// SnapshotStoring decides which of a job's snapshots go to its checkpoint folder, who writes them,
// and which are erased there. It owns SnapshotRecord.stored. It is not thread-safe.
class SnapshotStoring {
 public:
  // `record` must outlive this object. `every_steps` is the job's checkpoint.every_steps.
  SnapshotStoring(SnapshotRecord& record, int64_t every_steps)
      : record_(record), every_steps_(every_steps) {}

  // Adds the orders to store and to erase. Returns a snapshot that has just become whole there.
  std::optional<v1::Snapshot> Plan(SnapshotRound& round);

  // A snapshot that is being written has to stay in memory.
  bool writing() const { return writing_.has_value(); }
  bool IsWriting(int64_t id) const { return writing_ && writing_->id() == id; }
  absl::Time began() const { return began_; }
  // Returns the newest stored snapshot, whose id is 0 if there is none.
  const v1::Snapshot& newest() const;

 private:
  bool IsDue(const SnapshotRound& round) const;
  std::optional<v1::Snapshot> NoteEnd(const v1::Snapshot& snapshot, const SnapshotRound& round);
  void OrderErasures(SnapshotRound& round) const;

  SnapshotRecord& record_;
  const int64_t every_steps_;
  std::optional<v1::Snapshot> writing_;
  // This is the id of the last snapshot that was to be written.
  int64_t tried_ = 0;
  absl::Time began_ = absl::InfinitePast();
  absl::Time ended_ = absl::InfinitePast();
};

}  // namespace lockstep::coordinator
