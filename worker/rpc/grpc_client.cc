// CoordinatorClient over TrainerService.

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <iostream>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/steps.h"
#include "common/net/protocol.h"
#include "common/net/reconnecting_stream.h"
#include "lockstep/v1/trainer_service.grpc.pb.h"
#include "worker/rpc/activity.h"
#include "worker/rpc/coordinator_client.h"
#include "worker/rpc/grpc_store.h"

namespace lockstep::engine {
namespace {

// Steps wait for others to share a message with, as the whole group pays for the sender's time. The
// wait grows with the age of the generation, so that a recovery shows at once.
constexpr absl::Duration kShortestStepDelay = absl::Milliseconds(20);
constexpr absl::Duration kLongestStepDelay = absl::Milliseconds(250);
// Bounds the memory in a very long absence of the coordinator.
constexpr size_t kStepsKept = 200'000;
constexpr size_t kBytesPerMessage = 4 << 20;
constexpr size_t kMessageBytes = 4 << 10;
constexpr size_t kTracebackBytes = 32 << 10;
constexpr absl::Duration kFailureTimeout = absl::Seconds(5);

// What the worker told this process.
struct Identity {
  Address coordinator;
  Credentials credentials;
  std::string job;
  std::string trainer;
  std::string address;
};

absl::StatusOr<Identity> ReadIdentity() {
  const auto read = [](const char* name) -> absl::StatusOr<std::string> {
    if (const char* value = std::getenv(name)) return value;
    return absl::FailedPreconditionError(
        absl::StrCat("this program is a trainer, but ", name,
                     " is not set; start it as a job's command with 'lockstep run'"));
  };
  Identity identity;
  ASSIGN_OR_RETURN(identity.trainer, read(kTrainerVariable));
  ASSIGN_OR_RETURN(identity.job, read(kJobVariable));
  ASSIGN_OR_RETURN(identity.address, read(kAddressVariable));
  ASSIGN_OR_RETURN(const std::string coordinator, read(kCoordinatorVariable));
  ASSIGN_OR_RETURN(identity.coordinator, Address::Parse(coordinator));
  ASSIGN_OR_RETURN(const std::string credentials, read(kCredentialsVariable));
  ASSIGN_OR_RETURN(identity.credentials, Credentials::Find(identity.coordinator, credentials));
  return identity;
}

[[noreturn]] void Exit(int status) {
  (void)std::fflush(stdout);
  std::_Exit(status);
}

class GrpcClient final : public CoordinatorClient {
 public:
  GrpcClient(Identity identity, v1::Definition definition)
      : identity_(std::move(identity)),
        definition_(std::move(definition)),
        channel_(OpenChannel(identity_.coordinator, identity_.credentials)),
        stub_(channel_),
        conversation_(
            {.open = [this](grpc::ClientContext* context) { return stub_.AttachTrainer(context); },
             .compose = [this](bool first) { return Compose(first); },
             .receive =
                 [this](v1::AttachTrainerResponse response) { Receive(std::move(response)); },
             .broken = [this](const absl::Status& status) { OnBroken(status); }}) {
    conversation_.Start();
  }

  void Update(absl::FunctionRef<void(v1::TrainerStatus&)> change) override {
    {
      const absl::MutexLock lock(mutex_);
      change(status_);
      status_.set_sequence(status_.sequence() + 1);
    }
    conversation_.Poke();
  }

  void ReportStep(v1::Event step) override {
    {
      const absl::MutexLock lock(mutex_);
      // The coordinator took what it wanted of a generation's steps before it began the next.
      const int64_t generation = GenerationAndStep(step).first;
      DropSteps([&](const v1::Event& old) {
        return GenerationAndStep(old).first != generation || steps_.size() >= kStepsKept;
      });
      if (std::exchange(generation_, generation) != generation) first_step_at_ = absl::Now();
      steps_.push_back(std::move(step));
      warm_ = true;
    }
    SendSoon();
  }

  void ReportLog(v1::LogCall call) override {
    {
      const absl::MutexLock lock(mutex_);
      if (logs_.size() >= kStepsKept) logs_.pop_front();
      logs_.push_back(std::move(call));
    }
    SendSoon();
  }

  Orders orders() const override {
    const absl::MutexLock lock(mutex_);
    return orders_;
  }

  Orders Await(absl::FunctionRef<bool(const v1::TrainerOrders&)> wanted) override {
    Beat(v1::ACTIVITY_WAITING);
    const auto satisfied = [&]() ABSL_SHARED_LOCKS_REQUIRED(mutex_) { return wanted(*orders_); };
    const absl::MutexLock lock(mutex_, absl::Condition(&satisfied));
    return orders_;
  }

  void Listen(Listener listener) override {
    const absl::MutexLock lock(listener_mutex_);
    listener_ = std::move(listener);
  }

  bool connected() const override {
    const absl::MutexLock lock(mutex_);
    return connected_;
  }

  std::shared_ptr<collective::Store> OpenStore(int64_t generation) override {
    return OpenGrpcStore(channel_, identity_.job, generation);
  }

  const std::string& address() const override { return identity_.address; }

 private:
  void SendSoon() {
    absl::Duration age;
    {
      const absl::MutexLock lock(mutex_);
      if (!orders_->leads()) return;
      age = absl::Now() - first_step_at_;
    }
    conversation_.Poke(std::clamp(age, kShortestStepDelay, kLongestStepDelay));
  }

  void DropSteps(absl::FunctionRef<bool(const v1::Event&)> obsolete)
      ABSL_EXCLUSIVE_LOCKS_REQUIRED(mutex_) {
    while (!steps_.empty() && obsolete(steps_.front())) {
      steps_.pop_front();
      if (steps_sent_ > 0) --steps_sent_;
    }
  }

  v1::AttachTrainerRequest Compose(bool first) {
    v1::AttachTrainerRequest request;
    request.set_job(identity_.job);
    request.set_trainer(identity_.trainer);
    const absl::MutexLock lock(mutex_);
    *request.mutable_pulse() = ReadPulse();
    request.mutable_pulse()->set_warm(warm_);
    if (orders_->timeline_spans() > 0)
      *request.mutable_timeline() = ReadTimeline(orders_->timeline_spans());
    if (first) {
      *request.mutable_definition() = definition_;
      steps_sent_ = 0;
      sequence_sent_ = 0;
    }
    const bool reports = orders_->leads() || status_.phase() != v1::PHASE_TRAINING;
    for (size_t bytes = 0; reports && steps_sent_ < steps_.size(); ++steps_sent_) {
      // What follows must not overtake the steps.
      if (bytes > kBytesPerMessage) {
        conversation_.Poke();
        return request;
      }
      bytes += (*request.add_steps() = steps_[steps_sent_]).ByteSizeLong();
    }
    size_t bytes = 0;
    for (auto log = logs_.begin();
         orders_->leads() && log != logs_.end() && bytes < kBytesPerMessage; ++log) {
      bytes += (*request.add_logs() = *log).ByteSizeLong();
    }
    if (std::exchange(sequence_sent_, status_.sequence()) != status_.sequence()) {
      *request.mutable_status() = status_;
    }
    return request;
  }

  void Receive(v1::AttachTrainerResponse response) {
    auto orders = std::make_shared<const v1::TrainerOrders>(std::move(*response.mutable_orders()));
    if (orders->dismissed()) Exit(0);
    if (orders->print_stacks()) {
      PrintStacks();
      conversation_.Poke();
    }
    conversation_.SetHeartbeat(absl::Milliseconds(orders->heartbeat_ms()));
    {
      const absl::MutexLock lock(listener_mutex_);
      if (listener_) listener_(*orders);
    }
    const absl::MutexLock lock(mutex_);
    DropSteps([&](const v1::Event& step) {
      return GenerationAndStep(step).second <= orders->recorded_step();
    });
    while (orders->has_recorded_log() && !logs_.empty() &&
           Order(logs_.front().key()) <= Order(orders->recorded_log())) {
      logs_.pop_front();
    }
    orders_ = std::move(orders);
    connected_ = true;
    if (orders_->timeline_spans() > 0) conversation_.Poke();
  }

  void OnBroken(const absl::Status& status) {
    if (absl::IsFailedPrecondition(status) || absl::IsInvalidArgument(status) || IsDenial(status)) {
      ReportFailure({.message = std::string(status.message()), .permanent = true});
      Exit(1);
    }
    const absl::MutexLock lock(mutex_);
    connected_ = false;
  }

  const Identity identity_;
  const v1::Definition definition_;
  const std::shared_ptr<grpc::Channel> channel_;
  v1::TrainerService::Stub stub_;

  absl::Mutex listener_mutex_;
  Listener listener_ ABSL_GUARDED_BY(listener_mutex_);

  mutable absl::Mutex mutex_;
  v1::TrainerStatus status_ ABSL_GUARDED_BY(mutex_);
  int64_t sequence_sent_ ABSL_GUARDED_BY(mutex_) = 0;
  std::deque<v1::Event> steps_ ABSL_GUARDED_BY(mutex_);
  size_t steps_sent_ ABSL_GUARDED_BY(mutex_) = 0;
  int64_t generation_ ABSL_GUARDED_BY(mutex_) = 0;
  absl::Time first_step_at_ ABSL_GUARDED_BY(mutex_);
  std::deque<v1::LogCall> logs_ ABSL_GUARDED_BY(mutex_);
  bool warm_ ABSL_GUARDED_BY(mutex_) = false;
  Orders orders_ ABSL_GUARDED_BY(mutex_) = std::make_shared<const v1::TrainerOrders>();
  bool connected_ ABSL_GUARDED_BY(mutex_) = false;

  // Last, so that its threads end before anything that they use.
  ReconnectingStream<v1::AttachTrainerRequest, v1::AttachTrainerResponse> conversation_;
};

}  // namespace

bool HasWorker() { return std::getenv(kTrainerVariable) != nullptr; }

absl::StatusOr<std::unique_ptr<CoordinatorClient>> Connect(const v1::Definition& definition) {
  ASSIGN_OR_RETURN(Identity identity, ReadIdentity());
  return std::make_unique<GrpcClient>(std::move(identity), definition);
}

void ReportFailure(const Failure& failure) {
  if (!HasWorker()) return;
  if (const auto identity = ReadIdentity(); identity.ok()) {
    v1::ReportFailureRequest request;
    request.set_job(identity->job);
    request.set_trainer(identity->trainer);
    request.set_message(ValidUtf8(failure.message.substr(0, kMessageBytes)));
    request.set_permanent(failure.permanent);
    // Its end says the most.
    const size_t cut =
        failure.traceback.size() - std::min(failure.traceback.size(), kTracebackBytes);
    request.set_traceback(ValidUtf8(failure.traceback.substr(cut)));
    v1::ReportFailureResponse response;
    grpc::ClientContext context;
    context.set_deadline(absl::ToChronoTime(absl::Now() + kFailureTimeout));
    context.set_wait_for_ready(true);
    v1::TrainerService::Stub stub(OpenChannel(identity->coordinator, identity->credentials));
    if (stub.ReportFailure(&context, request, &response).ok()) return;
  }
  std::cerr << "lockstep: " << failure.message << '\n';
}

}  // namespace lockstep::engine
