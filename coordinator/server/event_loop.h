#pragma once

#include <functional>
#include <list>
#include <optional>
#include <vector>

#include <absl/functional/any_invocable.h>
#include <absl/synchronization/mutex.h>

#include "coordinator/core/cluster.h"
#include "coordinator/server/peers.h"
#include "coordinator/server/rendezvous.h"
#include "coordinator/storage/database.h"

namespace lockstep::coordinator {

// Runs the decisions on one thread, in rounds: apply all news, advance, store, answer. Nothing is
// answered before what it implies is stored, and everything in a round shares one transaction.
//
// If the disk takes no more, it goes back to what is stored, and only answers questions until there
// is room again. To workers and trainers that is like a restart, through which training goes on.
//
// The public methods are thread-safe.
class EventLoop {
 public:
  using Done = std::function<void(const absl::Status&)>;
  // Fills in a response. Returns false if there is nothing to say yet and the caller would wait.
  using Query = std::function<absl::StatusOr<bool>(Cluster&, Database&)>;

  using Mutation = std::function<absl::Status(Cluster&, const Database&, absl::Time)>;

  EventLoop(Database database, Rendezvous& rendezvous, const Authorizer& gate,
            const Timeouts& timeouts, int64_t database_bytes);

  // Loads the stored jobs. Call it once, before Run().
  absl::Status Load();
  // Says where the coordinator really listens. Call it before Run().
  void SetOwnAddress(Address own) { peers_.SetOwnAddress(std::move(own)); }
  // Serves until Stop(), or until the database is found damaged.
  absl::Status Run();
  void Stop();

  void Change(Mutation change, const Done& done);
  // Asks after each round that changed something, for up to 10 seconds, until `query` has an
  // answer. `bulk` ones take turns, so that readers of history hold up nobody.
  void Ask(Query query, const Done& done, bool bulk = false);
  // Without a request, the stream has ended. A `heartbeat` has no news, and waits for the next
  // round.
  void OnWorker(WorkerOutlet outlet, std::optional<v1::AttachWorkerRequest> request,
                bool heartbeat);
  void OnTrainer(TrainerOutlet outlet, std::optional<v1::AttachTrainerRequest> request,
                 bool heartbeat);

  // What is wrong with the disk, if anything. For a Query.
  const absl::Status& outage() const { return outage_; }

 private:
  struct Question {
    Query query;
    Done done;
    absl::Time deadline;
    bool bulk = false;
    bool due = true;
  };

  // `refuse` runs instead of `task` if the dispatcher has stopped.
  void Post(absl::AnyInvocable<void(absl::Time)> task, bool urgent, const Done& refuse);
  template <typename Outlet, typename Request>
  void Hear(Outlet outlet, std::optional<Request> request, bool heartbeat);
  // Answers questions until the next round is due.
  void Rest();
  absl::Status Round(absl::Time now);
  absl::Status Decide(absl::Time now);
  void AnswerQuestions(bool changed, absl::Time now);
  void Refuse(const absl::Status& status);

  Rendezvous& rendezvous_;
  const Timeouts timeouts_;
  const int64_t database_bytes_;

  // Used only by the thread in Run().
  Database database_;
  std::unique_ptr<Cluster> cluster_;
  Peers peers_;
  std::vector<std::pair<Done, absl::Status>> replies_;
  std::list<Question> questions_;
  absl::Status outage_;
  absl::Time probe_at_;
  // When to hand back to the system what a job has freed.
  absl::Time trim_at_ = absl::InfiniteFuture();
  // What the last round's decisions took.
  absl::Duration cost_;

  absl::Mutex mutex_;
  std::vector<absl::AnyInvocable<void(absl::Time)>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool urgent_ ABSL_GUARDED_BY(mutex_) = false;
  std::list<Question> new_questions_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lockstep::coordinator
