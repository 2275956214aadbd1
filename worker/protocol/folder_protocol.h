#pragma once

#include <string>
#include <vector>

#include <absl/status/status.h>

#include "common/base/ids.h"
#include "lockstep/v1/trainer.pb.h"
#include "worker/protocol/reporter.h"

namespace lockstep::engine {

// What the owner of a job's checkpoint folder does to it, apart from writing checkpoints.
class CheckpointFolder {
 public:
  virtual ~CheckpointFolder() = default;

  // Marks the committed checkpoint of that name as readable.
  virtual absl::Status Mark(const std::string& name) = 0;
  // Removes what unfinished writes before the marked checkpoint have left behind.
  virtual void Sweep(const std::string& marked) = 0;
  // Removes the checkpoint that was written under `lease`. Returns whether that worked.
  virtual bool Prune(const LeaseId& lease) = 0;
};

// Carries out each of the coordinator's orders for the checkpoint folder once, and reports the
// outcomes. All its I/O goes through a CheckpointFolder. It is not thread-safe.
class FolderProtocol {
 public:
  // `reporter` must outlive the protocol.
  explicit FolderProtocol(Reporter& reporter) : reporter_(reporter) {}

  void MarkAndPrune(const v1::CheckpointOrders& orders, CheckpointFolder& folder);
  // Reports a write, which the coordinator then commits or discards.
  void OnWritten(const v1::CheckpointRef& written, const absl::Status& outcome);

 private:
  void PruneBacklog(CheckpointFolder& folder);

  Reporter& reporter_;
  // The orders that were last carried out.
  std::string marked_;
  google::protobuf::RepeatedPtrField<std::string> pruned_;
  // A checkpoint that cannot be removed wastes room, but is no reason to hold up the job. It is
  // reported as pruned, and waits here for another try.
  std::vector<LeaseId> backlog_;
};

}  // namespace lockstep::engine
