#pragma once

#include <functional>
#include <list>
#include <map>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include <absl/functional/any_invocable.h>
#include <absl/synchronization/mutex.h>

#include "coordinator/decisions/cluster.h"
#include "coordinator/edges/rendezvous.h"
#include "coordinator/edges/stream.h"
#include "coordinator/persistence/database.h"

namespace lockstep::coordinator {

// Runs the decisions on one thread, in rounds: apply all news, advance, store, answer. Nothing is
// answered before what it implies is stored, and everything in a round shares one transaction.
// The public methods are thread-safe.
class Dispatcher {
 public:
  using Done = std::function<void(const absl::Status&)>;
  using WorkerOutlet = std::shared_ptr<Outlet<v1::AttachWorkerResponse>>;
  using TrainerOutlet = std::shared_ptr<Outlet<v1::AttachTrainerResponse>>;
  // Fills in a response. Returns false if there is nothing to say yet and the caller would wait.
  using Query = std::function<absl::StatusOr<bool>(Cluster&, Database&)>;

  Dispatcher(Database database, Rendezvous& rendezvous, const Timeouts& timeouts);

  // Loads the stored jobs. Call it once, before Run().
  absl::Status Load();
  // Serves until Stop(), or until the database fails.
  absl::Status Run();
  void Stop();

  void Change(std::function<absl::Status(Cluster&, absl::Time)> change, const Done& done);
  // Asks after each round that changed something, for up to 10 seconds, until `query` has an
  // answer.
  void Ask(Query query, const Done& done);
  // Without a request, the stream has ended.
  void OnWorker(WorkerOutlet outlet, std::optional<v1::AttachWorkerRequest> request);
  void OnTrainer(TrainerOutlet outlet, std::optional<v1::AttachTrainerRequest> request);

 private:
  // A worker's or trainer's open stream.
  template <typename Response>
  struct Peer {
    std::string job;
    std::string id;
    // Counts the streams, so that a peer's newest one is known.
    int64_t number = 0;
    bool owed_answer = false;
    Response last_sent;
  };

  template <typename Response>
  using Peers = std::map<std::shared_ptr<Outlet<Response>>, Peer<Response>>;

  struct Question {
    Query query;
    Done done;
    absl::Time deadline;
    bool asked = false;
  };

  // `refuse` runs instead of `task` if the dispatcher has stopped.
  void Post(absl::AnyInvocable<void(absl::Time)> task, const Done& refuse);
  absl::Status Round(absl::Time now);
  void Refuse();

  template <typename Response>
  bool Admit(Peers<Response>& peers, const std::shared_ptr<Outlet<Response>>& outlet,
             int protocol_version, const std::string& job, const std::string& id);
  bool EndStream(const std::string& id, int64_t number);
  void HearWorker(const WorkerOutlet& outlet, v1::AttachWorkerRequest request, absl::Time now);
  void AnswerWorkers(bool all);
  void AnswerTrainers(const std::set<std::string>& reordered);
  void AnswerQuestions(bool changed, absl::Time now);

  Rendezvous& rendezvous_;
  const absl::Duration tick_;

  // Used only by the thread in Run().
  Database database_;
  Cluster cluster_;
  Peers<v1::AttachWorkerResponse> workers_;
  Peers<v1::AttachTrainerResponse> trainers_;
  std::map<std::string, int64_t> newest_stream_;
  int64_t streams_opened_ = 0;
  std::map<std::string, int64_t> stored_output_;
  std::vector<Database::JobLine> lines_;
  std::vector<std::pair<Done, absl::Status>> replies_;
  std::list<Question> questions_;

  absl::Mutex mutex_;
  std::vector<absl::AnyInvocable<void(absl::Time)>> tasks_ ABSL_GUARDED_BY(mutex_);
  bool stopping_ ABSL_GUARDED_BY(mutex_) = false;
};

}  // namespace lockstep::coordinator
