#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/time/time.h>

#include "common/base/text.h"
#include "common/job/batch_sizes.h"
#include "coordinator/core/job/checkpoint_ledger.h"
#include "coordinator/core/job/evaluations.h"
#include "coordinator/core/job/event_log.h"
#include "coordinator/core/job/exchange_version.h"
#include "coordinator/core/job/gang.h"
#include "coordinator/core/job/trainer.h"
#include "coordinator/core/node.h"
#include "coordinator/record.pb.h"
#include "lockstep/v1/job_service.pb.h"
#include "lockstep/v1/trainer_service.pb.h"
#include "lockstep/v1/worker_service.pb.h"

namespace lockstep::coordinator {

// What has to be stored about a job before any order that follows from it is sent.
struct JobChanges {
  JobId job;
  // Absent if only the progress changed.
  std::optional<JobRecord> record;
  ProgressRecord progress;
  std::vector<v1::Event> events;
  // A new job's serialized v1::Code, if it has any.
  std::string code;
};

// Every decision about one job. It does no I/O and reads no clock. Not thread-safe.
//
// The On... methods note what was heard. Advance() then decides from the whole picture, so the
// order in which news arrives does not matter, and a restarted coordinator needs no special path.
//
// A command begins as a Gang, and stays one unless a trainer attaches. The rest is for jobs that
// recover in place:
//
//   job.cc         inputs, and the job's end
//   job_ending.cc  the code after the loop, which a leader must run to its end
//   job_queue.cc   what the job asks of the scheduler, and gives up to it
//   job_roster.cc  which processes the job has: placement, silence, failure
//   job_regroup.cc generations and barriers
//   job_restore.cc going back to a checkpoint, on a node that has it
//   job_views.cc   what trainers, workers and users are told
class Job {
 public:
  Job(JobRecord record, ProgressRecord progress, const Timeouts& timeouts, absl::Time now);
  Job(const Job&) = delete;
  Job& operator=(const Job&) = delete;

  const JobId& id() const { return id_; }
  const JobRecord& record() const { return record_; }
  const Trainers& trainers() const { return trainers_; }
  bool finished() const { return record_.has_outcome(); }

  void OnTrainerRequest(const v1::AttachTrainerRequest& request, absl::Time now);
  void OnTrainerDisconnect(const TrainerId& trainer_id);
  void OnTrainerFailure(const v1::ReportFailureRequest& failure, absl::Time now);
  void OnProcess(const v1::TrainerProcess& process, absl::Time now);
  // See CancelJobRequest.
  void Cancel(bool at_once, absl::Time now, int signal = 0);
  void Fail(const std::string& error, absl::Time now) { Finish(v1::JOB_STATE_FAILED, error, now); }
  // See ScaleJobRequest.
  absl::Status Scale(std::optional<int> min, std::optional<int> max);
  absl::Status Pause(absl::Time now);
  absl::Status Resume(absl::Time now);
  // An `earlier` job has left checkpoints in this one's folder.
  void Inherit(const LedgerRecord& earlier);
  // Lets every deadline start anew, after a time in which the coordinator could hear nothing.
  void ExcuseSilence(absl::Time now);

  void Advance(const Nodes& nodes, absl::Time now);

  // Its trainers that are neither lost nor leaving; and the fewest that it can train with.
  int Headcount() const;
  int Least() const;
  // The slots that it lacks to train; and all that it has a use for beyond its own.
  int Shortfall() const;
  int Wanted() const;
  // Whether it would place a trainer now.
  bool WantsSlots(absl::Time now) const;
  // It only looks for its checkpoint on any node, which is no reason to disturb another job.
  bool Probes() const { return Seeking() && !keeper_ready_; }
  bool Accepts(const WorkerId& worker, const Node& node, absl::Time now) const;
  // The trainers that it must have on each of its nodes, or 0; and so, how many of a node's `slots`
  // it can take.
  int PerNode() const { return record_.has_gang() ? record_.spec().workers().per_node() : 0; }
  int Usable(int slots) const { return record_.has_gang() ? gang_.Usable(slots) : slots; }
  // See Gang::Held.
  Slots HeldSlots(absl::Time now) const;
  // Whether the trainer's slot is about to be free.
  bool IsVacating(const Trainer& trainer) const;

  // Sorts waiting jobs, the most urgent first. Time alone never reorders two that have not run.
  std::tuple<bool, double, double> PlaceInQueue(absl::Time now) const;
  bool MayShrink(const Job& other, absl::Time now) const;
  bool MaySuspend(const Job& other, absl::Time now) const;
  // What its slots are defended with: its priority, or for a while what it had aged to.
  int Standing(absl::Time now) const;
  // The trainers leave at a step's boundary, and behind a checkpoint if too few would stay.
  void Shrink(const std::vector<TrainerId>& trainers, const Job& winner, absl::Time now);
  void Suspend(const Job& winner, absl::Time now);
  // Notes whether it has to wait for slots.
  void NoteWait(absl::Time now);
  struct Obstacle {
    std::string text;
    // Even an empty cluster would not do.
    bool lasting = false;
  };
  void SetObstacle(Obstacle obstacle) { obstacle_ = std::move(obstacle); }
  // Places trainers on what it can use of `offers`, from the first on.
  void Take(std::vector<Offer> offers, absl::Time now);

  // Absent while the trainer has not said where it stands.
  std::optional<v1::TrainerOrders> OrdersFor(const TrainerId& trainer_id) const;
  // Absent while the trainer is not to start yet.
  std::optional<v1::Assignment> AssignmentOf(const Trainer& trainer) const;
  v1::JobStatus Describe(absl::Time now, bool brief = false) const;

  // Asks the members for their timelines. Profile() has those that have come.
  absl::Status AskForTimelines();
  bool AwaitsTimelines() const;
  v1::ProfileJobResponse Profile() const;

  // Absent if there is nothing to store.
  std::optional<JobChanges> TakeChanges();
  // Whether any order may have changed since the last call.
  bool TakeOrdersChanged() { return std::exchange(orders_changed_, false); }

 private:
  Trainer* Find(const std::string& trainer_id);
  // The trainers that are not lost and pass `filter`, oldest first.
  std::vector<Trainer*> Live(absl::FunctionRef<bool(const Trainer&)> filter);
  bool AnyLive(absl::FunctionRef<bool(const Trainer&)> filter) const;
  std::vector<Trainer*> Members();
  // Absent until a command's first trainer has said what they are.
  std::optional<BatchSizes> Sizes() const;
  // How many of so many slots it has a use for, as members.
  int Useful(int slots) const;
  // The most members, and the most trainers with the spares.
  int Seats() const;
  int Capacity() const;
  // Those of the seats that the present trainers would be of use in, or already have.
  int SeatsToFill();
  void CountSlotsInReach(const Nodes& nodes, absl::Time now);
  // Whether what the trainer holds is the job's state, and not one that was left behind.
  bool IsCurrent(const Trainer& trainer) const;
  // Whether some member holds the state, or may.
  bool HoldersLeft() const;
  // Whether it has been waiting for others for longer than any message takes.
  bool StandsStill(const Trainer& trainer) const;
  // See TrainerOrders.leads. Empty if nobody does.
  const std::string& Leader() const;

  // job.cc
  bool LeaveGang(const Trainer& attaching, absl::Time now);
  bool AgreesWithDefinition(Trainer& trainer, const v1::Definition& definition, absl::Time now);
  void WarnOnce(std::string message, absl::Time now);
  void Record(const Trainer& trainer, const v1::AttachTrainerRequest& request);
  void FollowOwner(absl::Time now);
  void WatchSave();
  void AwaitCheckpoint(const v1::Position& position);
  bool AdvanceEnd(absl::Time now);
  // Has `holder`'s state saved, and returns whether that is done.
  bool Secure(const Trainer& holder);
  void Finish(v1::JobState state, const std::string& error, absl::Time now,
              const std::string& traceback = "");

  // job_ending.cc
  void BeginEnding(const Trainer& holder);
  void OnExitInEnding(Trainer& trainer, const v1::ProcessEnd& end, const std::string& traceback,
                      absl::Time now);
  // Returns false if the ending has to run again, so that the job needs a restore.
  bool WatchEnding(absl::Time now);

  // job_queue.cc
  bool WantsOneTrainer() const { return Seeking() || record_.repeats_ending(); }
  bool Competes() const;
  absl::Duration Waited(absl::Time now) const;
  int Urgency(absl::Time now) const;
  void Announce(const char* action, const std::string& reason, absl::Time now);
  void Vacate(const std::string& reason);
  absl::Status CheckUnfinished() const;

  // job_roster.cc
  TrainerRecord& Place(const Offer& offer, int slot, int rank, absl::Time now);
  void OnExitInLoop(Trainer& trainer, const v1::ProcessEnd& end, const std::string& traceback,
                    absl::Time now);
  void DropSilent(const Nodes& nodes, absl::Time now);
  void WatchExit(Trainer& trainer, absl::Duration silence, absl::Time now);
  // Returns whether nobody holds the state, and a silent trainer on a live node is still to be
  // judged.
  bool AwaitSilent(const Nodes& nodes);
  absl::Duration ConnectTimeout(absl::Duration hang_timeout) const;
  void DropGivenUp(absl::Time now);
  void DropHung(absl::Time now);
  void ChooseLeavers(const Nodes& nodes);
  void Unseat(Trainer& trainer, const std::string& reason);
  void Remove(Trainer& trainer, const std::string& reason);
  void RemoveFailed(Trainer& trainer, const std::string& cause, absl::Time now,
                    const std::string& traceback = "");
  void CountFailure(int64_t attempt, const std::string& cause, absl::Time now,
                    const std::string& traceback = "");
  void OnPermanentFailure(Trainer& trainer, const std::string& cause, absl::Time now);
  void ShunNode(const Trainer& trainer, absl::Time now);
  void RemoveUnfit(Trainer& trainer, const std::string& cause, absl::Time now);

  // job_regroup.cc
  void Halt(v1::Halt urgency, const std::string& reason);
  void ChooseExchangeVersion(absl::Time now);
  void WatchGeneration();
  void PassBarrier(const std::vector<Trainer*>& members);
  void WatchDrift(absl::Time now);
  void Regroup(absl::Time now);
  Trainer* ChooseSource(absl::Time now);
  bool AwaitHolder(absl::Time now);
  bool ResolveGroupFailure(absl::Time now);
  std::vector<Trainer*> ChooseMembers(Trainer& source);
  void BeginGeneration(const std::vector<Trainer*>& chosen, const Trainer& source, absl::Time now);
  void EnterEpoch(const Trainer& holder, absl::Time now);
  void AnnounceEpoch(const Trainer& holder, int64_t epoch, absl::Time now);
  void ContinueFrom(const v1::Position& position, absl::Time now);

  // job_restore.cc
  void Restore(absl::Time now);
  bool AwaitRestorer(absl::Time now);
  void OnRestoreError(Trainer& restorer, absl::Time now);
  void ReplaceFailingOwner();
  void OnLacking(Trainer& restorer, absl::Time now);
  bool SeekNewerCheckpoint(absl::Time now);
  void WarnOfUnseenCheckpoint(const Trainer& trainer, absl::Time now);
  // Whether all that it wants for now is one trainer on the node that has its checkpoint.
  bool Seeking() const;

  // job_views.cc
  JobFingerprint OwnFacts() const;
  std::string WaitingFor(absl::Time now) const;

  const Timeouts timeouts_;
  const JobId id_;
  JobRecord record_;  // Its `trainers` live in trainers_ instead.
  Trainers trainers_;
  EventLog event_log_;
  CheckpointLedger ledger_;
  Evaluations evaluations_;
  Gang gang_;

  // Serialized.
  std::string stored_record_;
  ProgressRecord stored_progress_;
  bool orders_changed_ = true;

  // Set anew by each Advance().
  std::string waiting_for_;
  // It has too few trainers to train; or it does not even know whose state to go on from.
  bool starved_ = false;
  bool sourceless_ = false;
  std::optional<v1::Position> save_at_;
  Obstacle obstacle_;
  // Whether the node that has the checkpoint can take a trainer.
  bool keeper_ready_ = false;
  // The slots that it could have if it were alone. Only a job that is not recut counts them.
  int slots_in_reach_ = 0;
  // For the built-in trainer; made when it is first needed.
  mutable std::string spec_json_;

  // Pacing, which a restart may forget.
  absl::Time place_after_ = absl::InfinitePast();
  ExchangeVersionChooser version_chooser_{timeouts_.downgrade};
  int failed_starts_ = 0;
  // Trainers that have exited with status 0 within the loop, since the last new step.
  int clean_exits_ = 0;
  int aged_to_ = 0;
  absl::Time aged_until_ = absl::InfinitePast();
  absl::Time immune_until_ = absl::InfinitePast();
  absl::Time grow_after_ = absl::InfinitePast();
  // When each worker was found to lack the checkpoint that is to be restored.
  std::map<std::string, absl::Time> lacking_;
  struct Shun {
    absl::Time until;
    absl::Duration length;
  };
  std::map<std::string, Shun> shunned_;
  absl::Time last_call_ends_ = absl::InfinitePast();
  absl::Time leader_lost_at_ = absl::InfiniteFuture();
  int failed_groups_ = 0;
  int64_t last_failed_group_ = 0;
  // Trainers' warnings that have been passed on.
  std::set<std::string> warned_;
};

}  // namespace lockstep::coordinator
