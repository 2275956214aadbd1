// This program simulates nodes and trainers for `./dev bench control`. Each has a connection of its
// own to the real coordinator, and sends the messages that a real one sends. SIGUSR1 kills a
// trainer. Each generation is printed as a line of JSON once all its members have formed their
// group.
//
// usage: control-load HOST:PORT TRAINERS SLOTS_PER_NODE

#include <cstdlib>
#include <deque>
#include <iostream>
#include <set>

#include <absl/strings/numbers.h>
#include <grpcpp/support/async_unary_call.h>

#include "bench/async_streams.h"
#include "common/net/protocol.h"
#include "common/net/rpc.h"
#include "common/os/process.h"
#include "common/os/signals.h"
#include "lockstep/v1/store_service.grpc.pb.h"
#include "lockstep/v1/trainer_service.grpc.pb.h"
#include "lockstep/v1/worker_service.grpc.pb.h"
#include "worker/collective/vote.h"

namespace lockstep::bench {
namespace {

constexpr absl::Duration kStepTime = absl::Milliseconds(250);
// A real replacement takes at least this long to start.
constexpr absl::Duration kStartTime = absl::Seconds(4);
// The NCCL backend has one root for this many ranks. Each root publishes an id, and every rank
// reads all of the ids.
constexpr int kRanksPerRoot = 128;
constexpr size_t kNcclIdBytes = 128;
constexpr size_t kVoteEntryBytes = 32;

// All the simulated processes share the World, which also measures each generation.
struct World {
  struct GenerationStats {
    int ranked = 0;
    int formed = 0;
    absl::Time all_ranked_at;
    int64_t calls = 0;
    size_t bytes = 0;
  };

  void OnRank(const v1::Seat& assignment) {
    GenerationStats& stats = generations[assignment.generation()];
    if (++stats.ranked == assignment.world_size()) stats.all_ranked_at = absl::Now();
  }

  void OnGroup(const v1::Seat& assignment) {
    GenerationStats& stats = generations[assignment.generation()];
    if (++stats.formed < assignment.world_size()) return;
    started = true;
    std::cout
        << absl::StrFormat(
               R"({"event":"formed","generation":%d,"world_size":%d,"ranks_ms":%.1f,"group_ms":%.1f,"store_calls":%d,"store_bytes":%d})",
               assignment.generation(), assignment.world_size(),
               absl::ToDoubleMilliseconds(stats.all_ranked_at - death_at),
               absl::ToDoubleMilliseconds(absl::Now() - death_at), stats.calls, stats.bytes)
        << '\n'
        << std::flush;
  }

  Address coordinator;
  CompletionLoop loop;
  std::map<int64_t, GenerationStats> generations;
  absl::Time death_at = absl::Now();
  bool started = false;
  // This is the last step that the members have committed.
  int64_t step = 0;
};

class Trainer final : public AsyncStream<v1::AttachTrainerRequest, v1::AttachTrainerResponse> {
 public:
  Trainer(World& world, const v1::Assignment& assignment)
      : AsyncStream(world.loop),
        world_(world),
        job_(assignment.job()),
        id_(assignment.trainer()),
        channel_(OpenChannel(world.coordinator, {.token = assignment.token()})),
        stub_(channel_),
        store_(channel_) {
    status_.set_phase(v1::PHASE_STARTING);
    status_.set_sequence(1);
    Open(stub_, &v1::TrainerService::Stub::PrepareAsyncAttachTrainer);
  }

 private:
  using Then = std::function<void()>;

  v1::AttachTrainerRequest Compose() override {
    v1::AttachTrainerRequest request;
    request.set_job(job_);
    request.set_trainer(id_);
    request.mutable_pulse()->set_beats(++beats_);
    if (sequence_sent_ == 0) request.mutable_definition()->set_total_steps(1'000'000);
    if (std::exchange(sequence_sent_, status_.sequence()) != status_.sequence())
      *request.mutable_status() = status_;
    request.mutable_steps()->Swap(&steps_);
    return request;
  }

  void Enter(v1::Phase phase) {
    status_.set_phase(phase);
    status_.set_sequence(status_.sequence() + 1);
    SendSoon();
  }

  void Receive(const v1::AttachTrainerResponse& response) override {
    const v1::TrainerOrders& orders = response.orders();
    if (orders.dismissed()) return HangUp();
    SetHeartbeat(orders.heartbeat_ms());
    leads_ = orders.leads();
    if (!status_.has_epoch() && (orders.has_restore() || orders.has_epoch())) {
      status_.set_epoch(0);
      if (orders.has_restore()) status_.mutable_restored()->set_run(1);
      if (orders.has_restore()) status_.mutable_holding();
      Enter(v1::PHASE_HALTED);
    }
    if (orders.seat().generation() <= status_.halted_after()) return;
    if (orders.halt() != v1::HALT_UNSPECIFIED) {
      status_.set_halted_after(orders.seat().generation());
      if (status_.phase() == v1::PHASE_TRAINING)
        status_.mutable_holding()->mutable_position()->set_step(world_.step);
      Enter(v1::PHASE_HALTED);
    } else if (orders.seat().generation() > rank_assignment_.generation()) {
      rank_assignment_ = orders.seat();
      world_.OnRank(rank_assignment_);
      // All ranks are read before any group forms. On machines of their own, the other trainers
      // would not have to wait for this one either.
      loop().WhenIdle([this] {
        if (status_.halted_after() >= rank_assignment_.generation()) return;
        Enter(v1::PHASE_JOINING);
        FormGroup();
      });
    }
  }

  // Makes the store calls of NCCL's set-up and of Vote::Connect, in their order.
  void FormGroup() {
    const int rank = rank_assignment_.rank();
    const int size = rank_assignment_.world_size();
    const int fan_out = collective::Vote::kFanOut;
    std::vector<std::string> ids;
    for (int root = 0; root < size; root += kRanksPerRoot)
      ids.push_back(absl::StrCat("nccl/", root));
    const Then train = [this] {
      status_.mutable_holding()->set_generation(rank_assignment_.generation());
      *status_.mutable_holding()->mutable_position() = rank_assignment_.position();
      Enter(v1::PHASE_TRAINING);
      world_.OnGroup(rank_assignment_);
      if (leads_) Step(rank_assignment_.generation());
    };
    const Then find_parent = [=, this] {
      rank == 0 ? train() : Get({absl::StrCat("vote/", (rank - 1) / fan_out)}, train);
    };
    const Then vote = [=, this] {
      rank* fan_out + 1 < size ? Set(absl::StrCat("vote/", rank), kVoteEntryBytes, find_parent)
                               : find_parent();
    };
    const Then read_ids = [=, this] { Get(ids, vote); };
    rank % kRanksPerRoot == 0 ? Set(absl::StrCat("nccl/", rank), kNcclIdBytes, read_ids)
                              : read_ids();
  }

  void Set(const std::string& key, size_t bytes, Then then) {
    v1::SetRequest request;
    request.set_key(key);
    request.set_value(std::string(bytes, 'x'));
    Call(&v1::StoreService::Stub::AsyncSet, std::move(request), std::move(then));
  }

  void Get(const std::vector<std::string>& keys, Then then) {
    v1::GetRequest request;
    request.mutable_keys()->Assign(keys.begin(), keys.end());
    request.set_wait(true);
    Call(&v1::StoreService::Stub::AsyncGet, std::move(request), std::move(then));
  }

  template <typename Request, typename Response>
  void Call(std::unique_ptr<grpc::ClientAsyncResponseReader<Response>> (
                v1::StoreService::Stub::*method)(grpc::ClientContext*, const Request&,
                                                 grpc::CompletionQueue*),
            Request request, Then then) {
    struct Pending {
      grpc::ClientContext context;
      Response response;
      grpc::Status status;
    };
    const auto call = std::make_shared<Pending>();
    const int64_t generation = rank_assignment_.generation();
    request.mutable_scope()->set_job(job_);
    request.mutable_scope()->set_generation(generation);
    (store_.*method)(&call->context, request, loop().queue())
        ->Finish(&call->response, &call->status,
                 CompletionLoop::Tag(
                     [=, this, then = std::move(then), sent = request.ByteSizeLong()](bool) {
                       if (status_.halted_after() >= generation) return;
                       CHECK_OK(FromGrpc(call->status));
                       ++world_.generations[generation].calls;
                       world_.generations[generation].bytes += sent + call->response.ByteSizeLong();
                       then();
                     }));
  }

  void Step(int64_t generation) {
    if (status_.halted_after() >= generation) return;
    if (world_.generations[generation].formed == rank_assignment_.world_size()) {
      v1::Event& event = *steps_.Add();
      event.set_time(UnixSeconds(absl::Now()));
      event.mutable_step()->set_generation(generation);
      event.mutable_step()->set_step(++world_.step);
      event.mutable_step()->set_world_size(rank_assignment_.world_size());
      SendSoon();
    }
    loop().At(absl::Now() + kStepTime, [=, this] { Step(generation); });
  }

  World& world_;
  const std::string job_;
  const std::string id_;
  const std::shared_ptr<grpc::Channel> channel_;
  v1::TrainerService::Stub stub_;
  v1::StoreService::Stub store_;
  v1::TrainerStatus status_;
  v1::Seat rank_assignment_;
  google::protobuf::RepeatedPtrField<v1::Event> steps_;
  int64_t sequence_sent_ = 0;
  int64_t beats_ = 0;
  bool leads_ = false;
};

class Node final : public AsyncStream<v1::AttachWorkerRequest, v1::AttachWorkerResponse> {
 public:
  Node(World& world, const Credentials& credentials, int number, int slots)
      : AsyncStream(world.loop), world_(world), stub_(OpenChannel(world.coordinator, credentials)) {
    self_.set_worker(RandomToken());
    self_.set_name(absl::StrFormat("node-%04d", number));
    self_.set_device("cuda");
    self_.set_slots(slots);
    Open(stub_, &v1::WorkerService::Stub::PrepareAsyncAttachWorker);
  }

  void KillTrainer() {
    Child& child = children_.begin()->second;
    CHECK(child.trainer != nullptr);
    child.trainer->HangUp();
    child.process.mutable_end()->set_signal(SIGKILL);
    world_.death_at = absl::Now();
    SendSoon();
  }

 private:
  struct Child {
    v1::TrainerProcess process;
    Trainer* trainer = nullptr;
  };

  v1::AttachWorkerRequest Compose() override {
    v1::AttachWorkerRequest request = self_;
    for (const auto& [id, child] : children_) *request.add_processes() = child.process;
    return request;
  }

  void Receive(const v1::AttachWorkerResponse& orders) override {
    SetHeartbeat(orders.heartbeat_ms());
    std::set<std::string> assigned;
    for (const v1::Assignment& assignment : orders.assignments()) {
      assigned.insert(assignment.trainer());
      const auto [entry, is_new] = children_.try_emplace(assignment.trainer());
      if (!is_new) continue;
      entry->second.process.set_trainer(assignment.trainer());
      entry->second.process.set_pid(1 + static_cast<int>(trainers_.size()));
      // Real trainers don't all finish their imports in the same millisecond.
      const absl::Duration start =
          world_.started ? kStartTime : absl::Milliseconds(assignment.rank());
      loop().At(absl::Now() + start, [this, assignment] {
        if (const auto child = children_.find(assignment.trainer()); child != children_.end())
          child->second.trainer = &trainers_.emplace_back(world_, assignment);
      });
      SendSoon();
    }
    std::erase_if(children_, [&](const auto& entry) { return !assigned.contains(entry.first); });
  }

  World& world_;
  v1::WorkerService::Stub stub_;
  v1::AttachWorkerRequest self_;
  std::map<std::string, Child> children_;
  std::deque<Trainer> trainers_;
};

[[noreturn]] void Main(const std::vector<std::string>& words) {
  SignalReader signals({SIGUSR1});
  RaiseDescriptorLimit();
  int trainers = 0;
  int slots = 0;
  CHECK(words.size() == 3 && absl::SimpleAtoi(words[1], &trainers) &&
        absl::SimpleAtoi(words[2], &slots) && slots > 0);
  World world{.coordinator = Address::Parse(words[0]).value()};
  const Credentials credentials = Credentials::Find(world.coordinator, "").value();
  std::deque<Node> nodes;
  for (int left = trainers; left > 0; left -= slots)
    nodes.emplace_back(world, credentials, static_cast<int>(nodes.size()), std::min(left, slots));

  // The first to die is rank 0, so that nearly every rank changes.
  size_t deaths = 0;
  std::function<void()> await_signal = [&] {
    if (signals.Next()) nodes[deaths++ % nodes.size()].KillTrainer();
    world.loop.At(absl::Now() + absl::Milliseconds(20), await_signal);
  };
  await_signal();
  world.loop.Run();
}

}  // namespace
}  // namespace lockstep::bench

int main(int argc, char** argv) { lockstep::bench::Main({argv + 1, argv + argc}); }
