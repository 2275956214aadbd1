// This is the CoordinatorClient for a program that runs without a worker, as under a debugger. It
// holds a real coordinator::Job with one trainer, so such a run takes the same paths as any other.

#include <algorithm>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <iostream>

#include <absl/strings/match.h>
#include <absl/strings/numbers.h>
#include <absl/synchronization/mutex.h>
#include <absl/time/clock.h>

#include "common/base/messages.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/event_text.h"
#include "common/job/job_spec.h"
#include "common/net/protocol.h"
#include "coordinator/core/job/job.h"
#include "worker/rpc/coordinator_client.h"

namespace lockstep::engine {
namespace {

constexpr char kNode[] = "local";
constexpr absl::Duration kTick = absl::Milliseconds(100);
constexpr ptrdiff_t kEventsPerPage = 1000;
constexpr size_t kMostUntrackedEvents = 200'000;

// A group of one has nobody to meet.
class NoStore final : public collective::Store {
 public:
  absl::Status Set(const std::string& /*key*/, const std::string& /*value*/) override {
    return Absent();
  }
  absl::StatusOr<std::vector<std::string>> Get(const std::vector<std::string>& /*keys*/,
                                               absl::Duration /*timeout*/) override {
    return Absent();
  }
  absl::StatusOr<int64_t> Add(const std::string& /*key*/, int64_t /*amount*/) override {
    return Absent();
  }
  void Cancel() override {}

 private:
  static absl::Status Absent() {
    return absl::FailedPreconditionError("this trainer has no peers");
  }
};

class InProcessClient final : public CoordinatorClient {
 public:
  InProcessClient(coordinator::JobRecord record, const v1::Definition& definition,
                  std::function<void()> on_idle)
      : on_idle_(std::move(on_idle)),
        job_id_(record.id()),
        job_(std::move(record), {}, {.heartbeat = absl::InfiniteDuration()}, absl::Now()) {
    const absl::MutexLock lock(mutex_);
    job_.Place({{WorkerId(kNode), &nodes_.begin()->second, {0}}}, absl::Now());
    trainer_ = job_.trainers().begin()->first;
    v1::AttachTrainerRequest request;
    *request.mutable_definition() = definition;
    Exchange(std::move(request));
  }

  void Update(absl::FunctionRef<void(v1::TrainerStatus&)> change) override {
    const absl::MutexLock lock(mutex_);
    change(status_);
    status_.set_sequence(status_.sequence() + 1);
    v1::AttachTrainerRequest request;
    *request.mutable_status() = status_;
    Exchange(std::move(request));
  }

  void ReportStep(v1::Event step) override {
    const absl::MutexLock lock(mutex_);
    v1::AttachTrainerRequest request;
    *request.add_steps() = std::move(step);
    Exchange(std::move(request));
  }

  void ReportLog(v1::LogCall call) override {
    const absl::MutexLock lock(mutex_);
    v1::AttachTrainerRequest request;
    *request.add_logs() = std::move(call);
    Exchange(std::move(request));
  }

  Orders orders() const override {
    const absl::MutexLock lock(mutex_);
    return orders_;
  }

  Orders AwaitNewer(const Orders& seen, absl::Time deadline) override {
    const auto newer = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return orders_ != seen; };
    while (true) {
      {
        const absl::MutexLock lock(mutex_);
        if (!newer()) Exchange({});
        if (mutex_.AwaitWithTimeout(absl::Condition(&newer), kTick) || absl::Now() >= deadline) {
          return orders_;
        }
      }
      on_idle_();
    }
  }

  void Listen(Listener listener) override {
    const absl::MutexLock lock(mutex_);
    listener_ = std::move(listener);
  }

  bool connected() const override { return true; }
  const JobId& job() const override { return job_id_; }
  absl::StatusOr<std::vector<v1::Event>> ReadEvents(int64_t since) override {
    const absl::MutexLock lock(mutex_);
    const auto first = std::ranges::upper_bound(untracked_, since, {}, &v1::Event::seq);
    return std::vector(first, first + std::min(untracked_.end() - first, kEventsPerPage));
  }
  std::shared_ptr<collective::Store> OpenStore(int64_t /*generation*/) override {
    return std::make_shared<NoStore>();
  }
  const std::string& address() const override { return address_; }

 private:
  // Runs one round of the coordinator on `request`.
  void Exchange(v1::AttachTrainerRequest request) ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    request.set_trainer(trainer_.str());
    const absl::Time now = absl::Now();
    job_.OnTrainerRequest(request, now);
    job_.Advance(nodes_, now);
    const coordinator::JobChanges changes = job_.TakeChanges().value_or(coordinator::JobChanges());
    for (const v1::Event& event : changes.events) {
      if (event.has_generation()) {
        // The printer learns the job's length from this event, which is not worth a line.
        event_printer_.LineFor(event);
      } else if (const std::optional<std::string> line = event_printer_.LineFor(event)) {
        std::cerr << "lockstep: " + *line + "\n";
      }
    }
    if (status_.has_tracked_seq())
      untracked_.insert(untracked_.end(), changes.events.begin(), changes.events.end());
    while (!untracked_.empty() && (untracked_.front().seq() <= status_.tracked_seq() ||
                                   untracked_.size() > kMostUntrackedEvents)) {
      untracked_.pop_front();
    }
    if (std::optional<v1::TrainerOrders> orders = job_.OrdersFor(trainer_)) {
      if (listener_) listener_(*orders);
      if (Same(*orders, *orders_)) return;
      orders_ = std::make_shared<const v1::TrainerOrders>(*std::move(orders));
    }
  }

  const std::function<void()> on_idle_;
  const JobId job_id_;
  const std::string address_ = "127.0.0.1";
  const coordinator::Nodes nodes_{
      {WorkerId(kNode), {.name = kNode, .slots = 1, .connected = true}}};

  mutable absl::Mutex mutex_;
  coordinator::Job job_ ABSL_GUARDED_BY(mutex_);
  TrainerId trainer_ ABSL_GUARDED_BY(mutex_);
  EventPrinter event_printer_ ABSL_GUARDED_BY(mutex_){/*progress_lines=*/true};
  // The program's experiment trackers have yet to get these.
  std::deque<v1::Event> untracked_ ABSL_GUARDED_BY(mutex_);
  Listener listener_ ABSL_GUARDED_BY(mutex_);
  v1::TrainerStatus status_ ABSL_GUARDED_BY(mutex_);
  Orders orders_ ABSL_GUARDED_BY(mutex_) = std::make_shared<const v1::TrainerOrders>();
};

// The checkpoint is only read. What the program saves goes into its own folder.
absl::Status ResumeAsEnvironmentSays(v1::JobSpec& spec) {
  const char* source = std::getenv(kResumeFromVariable);
  if (source == nullptr || *source == '\0') return absl::OkStatus();
  std::error_code error;
  const std::string location =
      absl::StrContains(source, "://") ? source : std::filesystem::absolute(source, error).string();
  if (location != ValidUtf8(location)) return BadInput(kResumeFromVariable, " is not UTF-8");
  spec.set_resume_from(location);
  bool allows = false;
  if (const char* text = std::getenv(kAllowChangesVariable);
      text != nullptr && *text != '\0' && !absl::SimpleAtob(text, &allows)) {
    return BadInput(kAllowChangesVariable, " is '", ValidUtf8(text), "'; give 1 or 0");
  }
  spec.set_allow_changes(allows);
  return absl::OkStatus();
}

}  // namespace

absl::StatusOr<std::unique_ptr<CoordinatorClient>> CoordinateAlone(const v1::Definition& definition,
                                                                   Program program) {
  coordinator::JobRecord record;
  record.set_id(RandomToken());
  // Whoever debugs a script wants it to run from the same place each time, and apart from the real
  // job.
  record.set_fresh(true);
  v1::JobSpec& spec = *record.mutable_spec();
  spec.set_name(ValidUtf8(program.name));
  spec.add_command(spec.name());
  std::error_code error;
  const std::string dir =
      std::filesystem::current_path(error) / "checkpoints" / (spec.name() + "-plain");
  if (error || dir != ValidUtf8(dir)) {
    return BadInput("the current folder is gone, or its name is not UTF-8; start in another");
  }
  spec.mutable_checkpoint()->set_dir(dir);
  spec.mutable_checkpoint()->set_every_steps(0);
  spec.mutable_workers()->set_hang_timeout(0);
  RETURN_IF_ERROR(ResumeAsEnvironmentSays(spec));
  if (const auto fault = CompleteJobSpec(spec)) return BadInput(fault->message);
  return std::make_unique<InProcessClient>(std::move(record), definition,
                                           std::move(program.on_idle));
}

}  // namespace lockstep::engine
