#include "coordinator/edges/dispatcher.h"

#include <algorithm>
#include <chrono>

#include <absl/time/clock.h>

#include "common/messages.h"
#include "common/protocol.h"
#include "common/status.h"

namespace lockstep::coordinator {
namespace {

constexpr absl::Duration kLongestQuestion = absl::Seconds(10);

// The wall clock as it stood at the start, moved on by the steady clock, so that setting the
// system's time drops nobody.
absl::Time Now() {
  const auto steady = [] {
    return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
  };
  static const absl::Time origin = absl::Now() - steady();
  return origin + steady();
}

absl::Status ShuttingDown() { return absl::UnavailableError("the coordinator is shutting down"); }

template <typename Peer, typename Response>
void Answer(Outlet<Response>& outlet, Peer& peer, const std::optional<Response>& response) {
  if (response && (peer.owed_answer || !Same(*response, peer.last_sent))) {
    peer.last_sent = *response;
    outlet.Send(*response);
  }
  if (std::exchange(peer.owed_answer, false)) outlet.ReadNext();
}

}  // namespace

Dispatcher::Dispatcher(Database database, Rendezvous& rendezvous, const Timeouts& timeouts)
    : rendezvous_(rendezvous),
      tick_(std::min(absl::Milliseconds(50), timeouts.heartbeat / 20)),
      database_(std::move(database)),
      cluster_(timeouts, Now()) {}

absl::Status Dispatcher::Load() {
  ASSIGN_OR_RETURN(std::vector<Database::StoredJob> jobs, database_.LoadJobs());
  for (auto& [record, progress] : jobs) {
    cluster_.Load(std::move(record), std::move(progress), Now());
  }
  return Round(Now());
}

absl::Status Dispatcher::Run() {
  const auto has_news = [this]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
    return stopping_ || !tasks_.empty();
  };
  absl::Status status;
  for (bool stopping = false; !stopping;) {
    std::vector<absl::AnyInvocable<void(absl::Time)>> tasks;
    {
      const absl::MutexLock lock(mutex_);
      mutex_.AwaitWithTimeout(absl::Condition(&has_news), tick_);
      tasks.swap(tasks_);
      stopping = stopping_;
    }
    const absl::Time now = Now();
    for (auto& task : tasks) task(now);
    // After a failure the decisions are ahead of the disk, so none of them may be let out.
    if (status.ok()) status = Round(now);
    if (!status.ok()) Stop();
  }
  Refuse();
  return status;
}

void Dispatcher::Stop() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

void Dispatcher::Refuse() {
  for (const auto& [done, status] : replies_) done(ShuttingDown());
  for (const Question& question : questions_) question.done(ShuttingDown());
  for (const auto& [outlet, peer] : workers_) outlet->Close(ShuttingDown());
  for (const auto& [outlet, peer] : trainers_) outlet->Close(ShuttingDown());
}

void Dispatcher::Post(absl::AnyInvocable<void(absl::Time)> task, const Done& refuse) {
  {
    const absl::MutexLock lock(mutex_);
    if (!stopping_) {
      tasks_.push_back(std::move(task));
      return;
    }
  }
  refuse(ShuttingDown());
}

absl::Status Dispatcher::Round(absl::Time now) {
  const Cluster::Effects effects = cluster_.Advance(now);
  RETURN_IF_ERROR(database_.Commit(effects.changes, lines_));
  bool decided = false;
  for (const JobChanges& changes : effects.changes) {
    if (!changes.record) continue;
    decided = true;
    rendezvous_.SetGeneration(
        changes.job, changes.record->has_outcome() ? 0 : changes.record->generation().number());
  }
  AnswerTrainers({effects.reordered.begin(), effects.reordered.end()});
  AnswerWorkers(decided || effects.nodes_changed);
  for (const auto& [done, status] : std::exchange(replies_, {})) done(status);
  AnswerQuestions(!effects.changes.empty() || !effects.reordered.empty() || !lines_.empty(), now);
  lines_.clear();
  return absl::OkStatus();
}

void Dispatcher::Change(std::function<absl::Status(Cluster&, absl::Time)> change,
                        const Done& done) {
  Post([this, change = std::move(change),
        done](absl::Time now) { replies_.emplace_back(done, change(cluster_, now)); },
       done);
}

void Dispatcher::Ask(Query query, const Done& done) {
  Post([this, query = std::move(query),
        done](absl::Time now) { questions_.push_back({query, done, now + kLongestQuestion}); },
       done);
}

void Dispatcher::AnswerQuestions(bool changed, absl::Time now) {
  questions_.remove_if([&](Question& question) {
    const bool expired = now >= question.deadline;
    if (std::exchange(question.asked, true) && !changed && !expired) return false;
    const absl::StatusOr<bool> answered = question.query(cluster_, database_);
    if (answered.ok() && !*answered && !expired) return false;
    question.done(answered.status());
    return true;
  });
}

// Returns whether a request counts. One does not if its stream was replaced by a newer one.
template <typename Response>
bool Dispatcher::Admit(Peers<Response>& peers, const std::shared_ptr<Outlet<Response>>& outlet,
                       int protocol_version, const std::string& job, const std::string& id) {
  if (protocol_version != kProtocolVersion) {
    outlet->Close(absl::FailedPreconditionError(
        absl::StrCat("the coordinator speaks protocol version ", kProtocolVersion, ", not ",
                     protocol_version, "; run the same release of Lockstep everywhere")));
    return false;
  }
  const auto [entry, is_new] = peers.try_emplace(outlet, Peer<Response>{.job = job, .id = id});
  Peer<Response>& peer = entry->second;
  if (is_new) newest_stream_[id] = peer.number = ++streams_opened_;
  const auto newest = newest_stream_.find(id);
  if (peer.job != job || peer.id != id || newest == newest_stream_.end() ||
      newest->second != peer.number) {
    outlet->Close(absl::AbortedError("a newer stream has replaced this one"));
    return false;
  }
  peer.owed_answer = true;
  return true;
}

// Returns whether it was the peer's newest stream, so that the peer now has none.
bool Dispatcher::EndStream(const std::string& id, int64_t number) {
  const auto newest = newest_stream_.find(id);
  if (newest == newest_stream_.end() || newest->second != number) return false;
  newest_stream_.erase(newest);
  return true;
}

void Dispatcher::OnWorker(WorkerOutlet outlet, std::optional<v1::AttachWorkerRequest> request) {
  const Done refuse = [outlet](const absl::Status& status) { outlet->Close(status); };
  Post(
      [this, outlet = std::move(outlet), request = std::move(request)](absl::Time now) mutable {
        if (request) {
          HearWorker(outlet, *std::move(request), now);
        } else if (const auto peer = workers_.extract(outlet);
                   peer && EndStream(peer.mapped().id, peer.mapped().number)) {
          cluster_.OnWorkerDisconnect(peer.mapped().id);
        }
      },
      refuse);
}

void Dispatcher::HearWorker(const WorkerOutlet& outlet, v1::AttachWorkerRequest request,
                            absl::Time now) {
  if (!Admit(workers_, outlet, request.protocol_version(), "", request.worker())) return;
  if (const absl::Status status = cluster_.OnWorkerRequest(request, now); !status.ok()) {
    outlet->Close(status);
    return;
  }
  int64_t& stored = stored_output_[request.worker()];
  for (v1::OutputLine& output : *request.mutable_output()) {
    if (output.seq() <= stored) continue;
    stored = output.seq();
    if (cluster_.Find(output.job()) == nullptr) continue;
    v1::LogLine& line = lines_.emplace_back(Database::JobLine{.job = output.job()}).line;
    line.set_time(output.time());
    line.set_node(request.name());
    line.set_rank(output.rank());
    line.set_stream(output.from_stderr() ? "stderr" : "stdout");
    line.set_text(std::move(*output.mutable_text()));
  }
}

void Dispatcher::OnTrainer(TrainerOutlet outlet, std::optional<v1::AttachTrainerRequest> request) {
  const Done refuse = [outlet](const absl::Status& status) { outlet->Close(status); };
  Post(
      [this, outlet = std::move(outlet), request = std::move(request)](absl::Time now) {
        if (request) {
          if (!Admit(trainers_, outlet, request->protocol_version(), request->job(),
                     request->trainer())) {
            return;
          }
          if (Job* job = cluster_.Find(request->job())) job->OnRequest(*request, now);
        } else if (const auto peer = trainers_.extract(outlet);
                   peer && EndStream(peer.mapped().id, peer.mapped().number)) {
          if (Job* job = cluster_.Find(peer.mapped().job)) job->OnDisconnect(peer.mapped().id);
        }
      },
      refuse);
}

void Dispatcher::AnswerWorkers(bool all) {
  if (!all &&
      std::ranges::none_of(workers_, [](const auto& entry) { return entry.second.owed_answer; })) {
    return;
  }
  const auto orders = cluster_.WorkerOrders();
  for (auto& [outlet, peer] : workers_) {
    std::optional<v1::AttachWorkerResponse> response;
    if (const auto found = orders.find(peer.id); found != orders.end()) {
      response = found->second;
      response->set_stored_output(stored_output_[peer.id]);
    }
    Answer(*outlet, peer, response);
  }
}

void Dispatcher::AnswerTrainers(const std::set<std::string>& reordered) {
  for (auto& [outlet, peer] : trainers_) {
    if (!peer.owed_answer && !reordered.contains(peer.job)) continue;
    std::optional<v1::AttachTrainerResponse> response;
    if (const Job* job = cluster_.Find(peer.job); job == nullptr) {
      response.emplace().mutable_orders()->set_dismissed(true);
    } else if (std::optional<v1::TrainerOrders> orders = job->OrdersFor(peer.id)) {
      *response.emplace().mutable_orders() = *std::move(orders);
    }
    Answer(*outlet, peer, response);
  }
}

}  // namespace lockstep::coordinator
