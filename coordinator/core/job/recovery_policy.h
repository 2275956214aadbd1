#pragma once

#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/core/job/trainer.h"
#include "coordinator/core/node.h"
#include "lockstep/v1/trainer_service.pb.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep::coordinator {

// A Demand is what a job asks of the scheduler.
struct Demand {
  // The job cannot train with fewer trainers than this.
  int minimum = 0;
  // The job lacks this many slots to train.
  int shortfall = 0;
  // The job has a use for this many slots beyond its own.
  int wanted = 0;
  // After a failure, the job places no trainer before this time.
  absl::Time not_before = absl::InfinitePast();
  // The job only tries free slots to find its checkpoint, so it preempts nobody.
  bool searching_for_checkpoint = false;
};

// An Offer is the scheduler's answer: free slots on one node.
struct Offer {
  WorkerId worker;
  const Node* node = nullptr;
  std::vector<int> slots;
};

// Each element is a worker and the number of one of its slots.
using Slots = std::set<std::pair<WorkerId, int>>;

// A RecoveryPolicy decides which processes a job runs, and what follows when one of them fails.
// There are two:
//
//   in_place/in_place_recovery.h  The surviving trainers go on, in the same processes.
//   restart/restart_recovery.h    All processes stop and start again, as under torchrun.
//
// The Job owns its policy, and lends it the parts that all jobs have. A policy ends the job through
// the Lifecycle. After OnEnd(), only the const methods and Save() are called. Policies do no I/O,
// read no clock, and are not thread-safe.
class RecoveryPolicy {
 public:
  virtual ~RecoveryPolicy() = default;

  // A trainer calls the coordinator only if its program recovers in place. Returns whether the Job
  // is to replace this policy for that reason, before it passes on the trainer's request.
  virtual bool GivesWayTo(const Trainer& caller) = 0;
  virtual void OnTrainerRequest(Trainer& trainer, const v1::AttachTrainerRequest& request,
                                absl::Time now) = 0;
  // Takes what a worker says about the trainer's process.
  virtual void OnProcess(Trainer& trainer, const v1::TrainerProcess& process, absl::Time now) = 0;
  virtual void OnSnapshotReport(const WorkerId& /*worker*/, const v1::SnapshotReport& /*report*/) {}
  // The trainer is about to exit, and Trainer::failure says why.
  virtual void OnFailure(Trainer& trainer, absl::Time now) = 0;
  // The trainer has failed in a way in which another attempt would fail too.
  virtual void OnPermanentFailure(Trainer& trainer, const std::string& cause, absl::Time now) = 0;
  // A user has cancelled the job, and would like its processes to get `signal`.
  virtual void OnCancel(int signal) = 0;
  // Stops the training in an orderly way, because trainers have to give up their slots.
  virtual void Interrupt(const std::string& reason) = 0;
  // Decides what follows from everything that was heard.
  virtual void Advance(const Nodes& nodes, absl::Time now) = 0;
  // Adds the job's result to `outcome`, and frees what only a running job needs.
  virtual void OnEnd(v1::FinishedEvent& outcome) = 0;

  // Returns the slots that the job needs, assuming that it competes for any.
  virtual Demand SlotDemand() const = 0;
  // Returns the number of trainers that the job must have on each of its nodes, or 0 for any.
  virtual int PerNode() const = 0;
  // Returns whether a job that has no trainers is still being saved.
  virtual bool IsSaving() const { return false; }
  // Returns whether the job can give up some of its slots without losing work.
  virtual bool CanShrink() const = 0;
  virtual bool Accepts(const WorkerId& worker, const Node& node, absl::Time now) const = 0;
  // Returns the slots that other jobs are to keep off, as this one is likely to need them again.
  virtual Slots HeldSlots(absl::Time now) const = 0;
  // Places trainers on as much of `offers` as the job can use, beginning with the first.
  virtual void Place(std::vector<Offer> offers, absl::Time now) = 0;

  // These add the policy's part to a message that the Job has begun.
  virtual void CompleteOrders(const Trainer& trainer, v1::TrainerOrders& orders) const = 0;
  // Returns false if the trainer is not to start yet.
  virtual bool CompleteAssignment(const Trainer& trainer, v1::Assignment& assignment) const = 0;
  // Adds the orders that concern no single trainer.
  virtual void CompleteWorkerOrders(std::map<WorkerId, v1::AttachWorkerResponse>& /*all*/) const {}
  // Returns whether those orders may have changed since the last call.
  virtual bool TakeNewWorkerOrders() { return false; }
  // Sets at least the state, to running or waiting, and what the job waits for.
  virtual void CompleteStatus(v1::JobStatus& status, absl::Time now) const = 0;
  // Writes the policy's fields of the record that is about to be stored.
  virtual void Save(JobRecord& record) = 0;
};

// Returns how many of a node's `slots` a job can take, given its RecoveryPolicy::PerNode().
inline int UsableSlots(int slots, int per_node) {
  if (per_node == 0) return slots;
  return slots < per_node ? 0 : per_node;
}

}  // namespace lockstep::coordinator
