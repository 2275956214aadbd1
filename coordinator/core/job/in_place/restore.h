#pragma once

#include <map>
#include <string>

#include <absl/time/time.h>

#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/in_place/checkpoint_ledger.h"
#include "coordinator/core/job/in_place/holdup.h"
#include "coordinator/core/job/in_place/membership.h"
#include "coordinator/core/job/lifecycle.h"
#include "coordinator/core/job/roster.h"
#include "coordinator/core/timeouts.h"

namespace lockstep::coordinator {

// Restore brings a job back to a checkpoint, or to its initial state, when no trainer holds the
// state. One trainer, the *restorer*, reads the checkpoint, and later sends it to the others.
//
// The nodes need not share a local checkpoint folder. So a restorer on another node than the one
// that wrote the checkpoint, the *checkpoint's node*, is told what to expect. If it lacks that, the
// job wants nothing but one trainer on the checkpoint's node. While that node is away, the job
// tries other nodes in turn, because a disk may come back under another name.
//
// Nothing here is stored. InPlaceRecovery owns this object. It is not thread-safe.
class Restore {
 public:
  // The spec in `stored` and the other references must outlive this object.
  Restore(const JobRecord& stored, const Timeouts& timeouts, Lifecycle& lifecycle, Roster& roster,
          EventLog& event_log, CheckpointLedger& ledger, Membership& membership)
      : job_(stored.id()),
        spec_(stored.spec()),
        fresh_(stored.fresh()),
        timeouts_(timeouts),
        lifecycle_(lifecycle),
        roster_(roster),
        event_log_(event_log),
        ledger_(ledger),
        membership_(membership) {}

  // Notes whether the checkpoint's node can take a trainer. Call it in every round.
  void CheckNodes(const Nodes& nodes);
  // Removes the trainers that have begun their loop, and picks a restorer of `exchange_version`.
  // Returns it, or null if no trainer is ready.
  const Trainer* Begin(int exchange_version);
  // Acts on the restorer's status. Returns whether a restore is under way, which holds up
  // everything else. It may end the job.
  bool AwaitRestorer(int exchange_version, Holdup& holdup, absl::Time now);
  // Returns until when the first generation after the restore waits for more trainers.
  absl::Time last_call_ends() const { return last_call_ends_; }

  // A coordinator that knows nothing of the folder learns of checkpoints from the trainers that
  // start. Returns whether one has a newer checkpoint than was restored, so that the job starts
  // over.
  bool StartOverIfNewerCheckpoint(absl::Time now);
  // Warns if a trainer brings such a checkpoint after the job has begun to train.
  void WarnOfNewerCheckpoint(const Trainer& trainer, absl::Time now);

  // Returns whether a restorer has found that the nodes do not share the checkpoint folder.
  bool folder_is_local() const { return !lacking_.empty(); }
  // Returns whether all that the job wants for now is one trainer on the checkpoint's node.
  bool NeedsCheckpointNode() const;
  bool checkpoint_node_ready() const { return checkpoint_node_ready_; }
  // Returns whether a trainer on this node could be of use to the restore.
  bool Accepts(const WorkerId& worker, const Node& node, absl::Time now) const;

 private:
  bool IsOnCheckpointNode(const Trainer& trainer) const {
    return trainer.record.node() == ledger_.expected().node();
  }
  bool HadError(const Trainer& trainer) const { return errors_.contains(trainer.record.node()); }
  void OnRestored(const Trainer& restorer, absl::Time now);
  void OnError(Trainer& restorer, int exchange_version, absl::Time now);
  void OnLacking(Trainer& restorer, absl::Time now);

  const JobId job_;
  const v1::JobSpec& spec_;
  const bool fresh_;
  const Timeouts& timeouts_;
  Lifecycle& lifecycle_;
  Roster& roster_;
  EventLog& event_log_;
  CheckpointLedger& ledger_;
  Membership& membership_;

  // This says when each worker was found to lack the checkpoint.
  std::map<WorkerId, absl::Time> lacking_;
  // This says since when restores have been failing on each node, by the node's name.
  std::map<std::string, absl::Time> errors_;
  bool checkpoint_node_ready_ = false;
  absl::Time last_call_ends_ = absl::InfinitePast();
};

}  // namespace lockstep::coordinator
