#include "coordinator/server/event_loop.h"

#include <malloc.h>

#include <algorithm>
#include <chrono>
#include <iostream>

#include <absl/time/clock.h>

#include "common/base/status.h"

namespace lockstep::coordinator {
namespace {

constexpr absl::Duration kLongestQuestion = absl::Seconds(10);
constexpr absl::Duration kTimeForBulk = absl::Milliseconds(5);
constexpr absl::Duration kBetweenProbes = absl::Seconds(1);
// A round looks at every trainer. With thousands of them, news is better left to gather for a
// moment, so that the processors are free to bring it in. Heartbeats can wait much longer.
constexpr int kRestPerCost = 4;
constexpr int kIdlePerCost = 40;
constexpr absl::Duration kCheapRound = absl::Milliseconds(1);
constexpr absl::Duration kTick = absl::Milliseconds(50);
// By then the streams of a job's last trainers have been freed too.
constexpr absl::Duration kTrimDelay = absl::Milliseconds(500);
constexpr int kLargeAllocation = 1 << 20;

// The wall clock as it stood at the start, moved on by the steady clock, so that setting the
// system's time drops nobody.
absl::Time Now() {
  const auto steady = [] {
    return absl::FromChrono(std::chrono::steady_clock::now().time_since_epoch());
  };
  static const absl::Time origin = absl::Now() - steady();
  return origin + steady();
}

// This thread's.
absl::Duration ProcessorTime() {
  timespec used{};
  clock_gettime(CLOCK_THREAD_CPUTIME_ID, &used);
  return absl::DurationFromTimespec(used);
}

absl::Status ShuttingDown() { return absl::UnavailableError("the coordinator is shutting down"); }

}  // namespace

EventLoop::EventLoop(Database database, Rendezvous& rendezvous, const Authorizer& gate,
                     const Timeouts& timeouts, int64_t database_bytes)
    : rendezvous_(rendezvous),
      timeouts_(timeouts),
      database_bytes_(database_bytes),
      database_(std::move(database)),
      peers_(gate) {}

absl::Status EventLoop::Load() {
  ASSIGN_OR_RETURN(std::vector<Database::StoredJob> jobs, database_.LoadJobs());
  cluster_ = std::make_unique<Cluster>(timeouts_, Now());
  for (auto& [record, progress] : jobs) {
    if (!record.has_outcome())
      rendezvous_.SetGeneration(JobId(record.id()), record.generation().number());
    cluster_->LoadJob(std::move(record), std::move(progress), Now());
  }
  return absl::OkStatus();
}

void EventLoop::Rest() {
  const absl::Duration longest = timeouts_.heartbeat / 20;
  const absl::Time latest = Now() + std::min(longest, std::max(kTick, kIdlePerCost * cost_));
  const absl::Time earliest = Now() + (cost_ > kCheapRound ? std::min(longest, kRestPerCost * cost_)
                                                           : absl::ZeroDuration());
  for (bool urgent = false;;) {
    const absl::Duration left = (urgent ? earliest : latest) - Now();
    if (left <= absl::ZeroDuration()) return;
    const auto has_news = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) {
      return stopping_ || urgent_ != urgent || !new_questions_.empty();
    };
    {
      const bool behind = std::ranges::any_of(questions_, &Question::due);
      const absl::MutexLock lock(mutex_);
      if (!behind) mutex_.AwaitWithTimeout(absl::Condition(&has_news), left);
      if (stopping_) return;
      urgent = urgent_;
      questions_.splice(questions_.end(), new_questions_);
    }
    AnswerQuestions(/*changed=*/false, Now());
  }
}

absl::Status EventLoop::Run() {
  // By default malloc raises this as it sees large messages, and each thread then keeps tens of MB.
  mallopt(M_MMAP_THRESHOLD, kLargeAllocation);
  mallopt(M_TRIM_THRESHOLD, 2 * kLargeAllocation);
  absl::Status status = Round(Now());
  for (bool stopping = false; !stopping;) {
    if (status.ok())
      Rest();
    else
      Stop();
    std::vector<absl::AnyInvocable<void(absl::Time)>> tasks;
    {
      const absl::MutexLock lock(mutex_);
      tasks.swap(tasks_);
      urgent_ = false;
      questions_.splice(questions_.end(), new_questions_);
      stopping = stopping_;
    }
    const absl::Time now = Now();
    for (auto& task : tasks) task(now);
    // After a failure the decisions are ahead of the disk, so none of them may be let out.
    if (status.ok()) status = Round(now);
  }
  Refuse(ShuttingDown());
  for (const Question& question : questions_) question.done(ShuttingDown());
  return status;
}

void EventLoop::Stop() {
  const absl::MutexLock lock(mutex_);
  stopping_ = true;
}

void EventLoop::Refuse(const absl::Status& status) {
  for (const auto& [done, reply] : std::exchange(replies_, {})) done(status);
  peers_.CloseAll(status);
}

void EventLoop::Post(absl::AnyInvocable<void(absl::Time)> task, bool urgent, const Done& refuse) {
  {
    const absl::MutexLock lock(mutex_);
    if (!stopping_) {
      tasks_.push_back(std::move(task));
      urgent_ = urgent_ || urgent;
      return;
    }
  }
  refuse(ShuttingDown());
}

absl::Status EventLoop::Round(absl::Time now) {
  if (outage_.ok()) {
    const absl::Status status = Decide(now);
    if (!absl::IsResourceExhausted(status)) return status;
    outage_ = absl::ResourceExhaustedError(
        absl::StrCat("the coordinator's disk is full, so it changes nothing until there is room (",
                     status.message(), ")"));
    std::cerr << absl::StrCat("lockstep-coordinator: ", outage_.message(), "\n");
    probe_at_ = now + kBetweenProbes;
    Refuse(outage_);
    RETURN_IF_ERROR(Load());
  } else if (now >= probe_at_) {
    probe_at_ = now + kBetweenProbes;
    if (database_.Probe().ok()) {
      outage_ = absl::OkStatus();
      std::cerr << "lockstep-coordinator: the disk has room again\n";
      RETURN_IF_ERROR(Load());  // All deadlines start anew.
    }
  }
  AnswerQuestions(/*changed=*/false, now);
  return absl::OkStatus();
}

absl::Status EventLoop::Decide(absl::Time now) {
  const absl::Duration began = ProcessorTime();
  const Cluster::Effects effects = cluster_->Advance(now);
  cost_ = ProcessorTime() - began;
  const std::vector<Database::JobLine> lines = peers_.TakeLines();
  RETURN_IF_ERROR(database_.Commit(effects.changes, lines, effects.forgotten));
  bool crowded = !effects.forgotten.empty();
  for (const JobChanges& changes : effects.changes) {
    if (!changes.record) continue;
    if (changes.record->trainers().empty()) trim_at_ = std::min(trim_at_, now + kTrimDelay);
    crowded = crowded || changes.record->has_outcome();
    rendezvous_.SetGeneration(
        changes.job, changes.record->has_outcome() ? 0 : changes.record->generation().number());
  }
  if (crowded && database_.BytesUsed().value_or(0) > database_bytes_) cluster_->ForgetOldestJob();
  for (const auto& [done, status] : std::exchange(replies_, {})) done(status);
  AnswerQuestions(
      !effects.changes.empty() || !effects.jobs_with_new_orders.empty() || !lines.empty(), now);
  peers_.Answer(*cluster_, effects, now);
  if (now >= trim_at_) {
    trim_at_ = absl::InfiniteFuture();
    malloc_trim(0);
  }
  return absl::OkStatus();
}

void EventLoop::Change(Mutation change, const Done& done) {
  Post(
      [this, change = std::move(change), done](absl::Time now) {
        if (!outage_.ok()) return done(outage_);
        replies_.emplace_back(done, change(*cluster_, database_, now));
      },
      /*urgent=*/true, done);
}

void EventLoop::Ask(Query query, const Done& done, bool bulk) {
  {
    const absl::MutexLock lock(mutex_);
    if (!stopping_) {
      new_questions_.push_back({std::move(query), done, Now() + kLongestQuestion, bulk});
      return;
    }
  }
  done(ShuttingDown());
}

void EventLoop::AnswerQuestions(bool changed, absl::Time now) {
  const absl::Time enough_at = Now() + kTimeForBulk;
  std::list<Question> waiting;
  for (auto next = questions_.begin(); next != questions_.end();) {
    const auto question = next++;
    const bool expired = now >= question->deadline;
    question->due = question->due || changed || expired;
    if (!question->due || (question->bulk && Now() > enough_at)) continue;
    question->due = false;
    const absl::StatusOr<bool> answered = question->query(*cluster_, database_);
    if (answered.ok() && !*answered && !expired) {
      waiting.splice(waiting.end(), questions_, question);
    } else {
      question->done(answered.status());
      questions_.erase(question);
    }
  }
  questions_.splice(questions_.end(), waiting);
}

template <typename Outlet, typename Request>
void EventLoop::Hear(Outlet outlet, std::optional<Request> request, bool heartbeat) {
  const Done refuse = [outlet](const absl::Status& status) { outlet->Close(status); };
  Post(
      [this, outlet = std::move(outlet), request = std::move(request)](absl::Time now) mutable {
        if (!outage_.ok()) return outlet->Close(outage_);
        peers_.Hear(outlet, std::move(request), *cluster_, now);
      },
      !heartbeat, refuse);
}

void EventLoop::OnWorker(WorkerOutlet outlet, std::optional<v1::AttachWorkerRequest> request,
                         bool heartbeat) {
  Hear(std::move(outlet), std::move(request), heartbeat);
}

void EventLoop::OnTrainer(TrainerOutlet outlet, std::optional<v1::AttachTrainerRequest> request,
                          bool heartbeat) {
  Hear(std::move(outlet), std::move(request), heartbeat);
}

}  // namespace lockstep::coordinator
