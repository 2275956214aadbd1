#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/trainer.h"
#include "coordinator/core/node.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep::coordinator {

// A node's free slots.
struct Offer {
  WorkerId worker;
  const Node* node = nullptr;
  std::vector<int> slots;
};

// Each a worker's id and a slot there.
using Slots = std::set<std::pair<WorkerId, int>>;

// Runs a command as torchrun would: its processes start together, learn their ranks from their
// environment, and all stop when one fails. They never call the coordinator, so all that is known
// of them comes from their workers.
//
// A gang is judged only once none of it is left. By then every node has either confirmed the end of
// its processes or been lost, which tells a script's own failure from one that a dead peer caused.
class Gang {
 public:
  struct Outcome {
    v1::JobState state;
    std::string error;
    std::string traceback;
  };

  // All three must outlive the gang.
  Gang(JobRecord& job, Trainers& trainers, EventLog& journal)
      : job_(job), trainers_(trainers), event_log_(journal) {}

  void OnProcess(const Trainer& trainer, const v1::TrainerProcess& process);
  // Does nothing if the processes are stopping already.
  void Stop(int signal);
  // Whether no process has failed or been told to stop.
  bool whole() const { return job_.gang().stop_signal() == 0 && !Failed(); }
  // Stops the gang for a reason that is not the script's doing.
  void Excuse(const std::string& reason);

  // Returns how the job has ended, if it has.
  std::optional<Outcome> Advance(const Nodes& nodes, absl::Time now);
  std::string WaitingFor(absl::Time now) const;

  // Of `offers`, the slots to start on now, in the order of rank. A running gang that could be
  // larger with them stops instead.
  std::vector<Offer> Choose(std::vector<Offer> offers, absl::Time now);

  // The smallest size that it may start at; and how many of a node's `slots` it can take.
  int Least() const;
  int Usable(int slots) const;

  // The slots that other jobs are to keep off, since the gang is likely to start on them again.
  Slots Held(absl::Time now) const { return now < hold_until_ ? slots_ : Slots(); }

  // Rank 0 starts first, since its worker picks the port that the others must know.
  bool MayStart(const Trainer& trainer) const {
    return trainer.record.rank() == 0 || job_.gang().master_port() > 0;
  }
  void Instruct(const Trainer& trainer, v1::Assignment& assignment) const;

 private:
  bool Failed() const;
  void Announce(absl::Time now);
  // Returns whether the trainer is gone for good.
  bool Follow(const Trainer& trainer, const Nodes& nodes, bool disturbed);
  // Whether that goes for all the trainers that are left, though their workers cannot say so.
  bool AreKnownDead(const Nodes& nodes) const;
  void Blame(const Trainer& trainer, const v1::ProcessEnd& end);
  std::optional<Outcome> Judge(absl::Time now);

  JobRecord& job_;
  Trainers& trainers_;
  EventLog& event_log_;

  // Until the next Advance().
  std::map<std::string, v1::ProcessEnd> ends_;
  // Pacing, which a restart may forget.
  absl::Time started_at_ = absl::InfinitePast();
  absl::Time start_after_ = absl::InfinitePast();
  std::optional<absl::Time> failed_at_;
  std::optional<absl::Time> larger_since_;
  Slots slots_;
  absl::Time hold_until_ = absl::InfinitePast();
};

}  // namespace lockstep::coordinator
