#include "coordinator/core/job/gang.h"

#include <algorithm>
#include <csignal>
#include <tuple>

#include <absl/strings/match.h>

#include "common/job/job_spec.h"

namespace lockstep::coordinator {
namespace {

// When only echoes of a failure have been heard, the process at fault gets this long to say why.
constexpr absl::Duration kTimeToExplain = absl::Seconds(1);
// How long the slots that are left wait for a lost node's replacement.
constexpr absl::Duration kTimeToHold = absl::Minutes(1);
// Nodes tend to come several at a time, and each start costs the work since the last checkpoint.
constexpr absl::Duration kTimeToSettle = absl::Seconds(1);
constexpr absl::Duration kLeastTimeBetweenStarts = absl::Seconds(1);

// A process that had to be stopped may only have logged an exception that it handled.
constexpr int kFailed = 0;
constexpr int kHadTraceback = 1;
constexpr int kEchoed = 2;

bool IsClean(const v1::ProcessEnd& end) { return end.exit_code() == 0 && end.signal() == 0; }

// A node that is only known from the database has not had the time to connect.
bool IsDisconnected(const Node& node) { return node.slots > 0 && !node.connected; }

// Whether this is what Gloo, NCCL or the store say when a peer has gone.
bool IsEcho(std::string_view error) {
  return std::ranges::any_of(
      std::initializer_list<std::string_view>{"gloo/transport", "Connection closed by peer",
                                              "DistBackendError", "DistNetworkError",
                                              "DistStoreError"},
      [&](std::string_view sign) { return absl::StrContains(error, sign); });
}

}  // namespace

void Gang::OnProcess(const Trainer& trainer, const v1::TrainerProcess& process) {
  GangRecord& gang = *job_.mutable_gang();
  if (process.master_port() > 0) {
    gang.set_master_address(process.master_address());
    gang.set_master_port(process.master_port());
  }
  if (process.listening()) gang.set_confirmed(true);
  if (process.has_end()) ends_.try_emplace(trainer.id.str(), process.end());
}

bool Gang::Failed() const {
  return job_.gang().has_failure() || std::ranges::any_of(ends_, [](const auto& entry) {
           return !IsClean(entry.second) && !entry.second.stopped();
         });
}

void Gang::Stop(int signal) {
  if (job_.gang().stop_signal() == 0) job_.mutable_gang()->set_stop_signal(signal);
}

void Gang::Excuse(const std::string& reason) {
  if (job_.gang().excuse().empty()) job_.mutable_gang()->set_excuse(reason);
  Stop(SIGTERM);
}

std::optional<Gang::Outcome> Gang::Advance(const Nodes& nodes, absl::Time now) {
  const GangRecord& gang = job_.gang();
  if (trainers_.empty()) {
    return job_.stopping() ? std::optional(Outcome{v1::JOB_STATE_CANCELLED}) : std::nullopt;
  }
  Announce(now);
  if (whole() && LargestSize(job_.spec().workers(), gang.size()) != gang.size()) {
    Excuse("the job was scaled");
  }
  if (slots_.empty()) {
    for (const auto& [id, trainer] : trainers_)
      slots_.emplace(trainer.worker, trainer.record.slot());
  }
  hold_until_ = now + kTimeToHold;
  const bool failed = Failed();
  std::erase_if(trainers_, [&](const auto& entry) { return Follow(entry.second, nodes, failed); });
  ends_.clear();
  if (AreKnownDead(nodes)) trainers_.clear();

  if (failed && !failed_at_) failed_at_ = now;
  if (failed_at_ && (gang.failure_doubt() != kEchoed || now > *failed_at_ + kTimeToExplain))
    Stop(SIGTERM);
  if (gang.stop_signal() != 0) {
    std::erase_if(trainers_, [&](const auto& entry) { return !MayStart(entry.second); });
  }
  return trainers_.empty() ? Judge(now) : std::nullopt;
}

// A program that turns out to recover in place numbers its generations itself, so this waits until
// the command's kind is known.
void Gang::Announce(absl::Time now) {
  GangRecord& gang = *job_.mutable_gang();
  if (!gang.confirmed() || gang.announced() || std::ssize(trainers_) < gang.size() ||
      std::ranges::any_of(trainers_,
                          [](const auto& entry) { return entry.second.record.pid() == 0; })) {
    return;
  }
  gang.set_announced(true);
  v1::GenerationEvent& event = *event_log_.Add(now).mutable_generation();
  event.set_generation(gang.number());
  event.set_reason(gang.start_reason());
  for (const auto& [id, trainer] : trainers_) {
    v1::Member& member = *event.add_members();
    member.set_rank(trainer.record.rank());
    member.set_pid(trainer.record.pid());
    member.set_node(trainer.record.node());
  }
}

bool Gang::Follow(const Trainer& trainer, const Nodes& nodes, bool disturbed) {
  const auto node = nodes.find(trainer.worker);
  // A node that has been silent for so long has no lease any more.
  const bool dropped = node == nodes.end() || node->second.lost;
  // A broken connection alone is no loss, but it is together with a failure in the gang.
  const bool lost = dropped || (disturbed && IsDisconnected(node->second));
  const auto end = ends_.find(trainer.id.str());
  const bool ended = end != ends_.end();
  if (ended && IsClean(end->second) && !end->second.stopped()) return true;
  if (lost || !node->second.open()) {
    Excuse(absl::StrCat("node ", trainer.record.node(), lost ? " was lost" : " was drained"));
  } else if (ended && !IsClean(end->second) &&
             (!end->second.stopped() || !end->second.traceback().empty())) {
    Blame(trainer, end->second);
  }
  return dropped || ended;
}

// Waiting for the leases to run out would add seconds to each node's death. So when a worker's
// connection has closed, and its process's peers failed only because theirs closed too, that
// process counts as dead.
bool Gang::AreKnownDead(const Nodes& nodes) const {
  return job_.gang().has_failure() && job_.gang().failure_doubt() == kEchoed &&
         std::ranges::all_of(trainers_, [&](const auto& entry) {
           return IsDisconnected(nodes.at(entry.second.worker));
         });
}

// The process at fault is rarely the first to exit, and may even have been stopped on its way out.
void Gang::Blame(const Trainer& trainer, const v1::ProcessEnd& end) {
  GangRecord& gang = *job_.mutable_gang();
  const bool killed = end.signal() == SIGKILL && !end.stopped();
  int doubt = end.stopped() ? kHadTraceback : kFailed;
  if (!killed && IsEcho(end.last_words())) doubt = kEchoed;
  if (gang.has_failure() &&
      std::tuple(gang.failure_doubt(), gang.failure().time()) <= std::tuple(doubt, end.time())) {
    return;
  }
  v1::Failure& failure = *gang.mutable_failure();
  failure.Clear();
  failure.set_cause(trainer.DescribeExit(end));
  failure.set_time(end.time());
  if (const std::string& traceback = trainer.TracebackAt(end); !traceback.empty())
    failure.set_traceback(traceback);
  gang.set_failure_doubt(doubt);
  gang.set_failure_by_signal(end.signal() != 0 && !end.stopped());
}

std::optional<Gang::Outcome> Gang::Judge(absl::Time now) {
  GangRecord& gang = *job_.mutable_gang();
  if (gang.stop_signal() == 0 && !gang.has_failure()) return Outcome{v1::JOB_STATE_SUCCEEDED};
  if (job_.stopping()) return Outcome{v1::JOB_STATE_CANCELLED};
  gang.set_start_reason(gang.excuse().empty() ? gang.failure().cause() : gang.excuse());
  if (!gang.excuse().empty()) {
    if (!job_.suspended()) event_log_.Warn(gang.excuse() + ", so the group starts again", now);
    return std::nullopt;
  }

  const v1::Failure& failure = *job_.mutable_last_failure() = gang.failure();
  const v1::WorkersSpec& workers = job_.spec().workers();
  // A script that starts from scratch could overwrite hours of results, so it must ask for
  // restarts.
  const int usual = !gang.confirmed() && gang.failure_by_signal() ? kDefaultMaxRestarts : 0;
  const int failures = event_log_.CountFailure();
  if (failures > (workers.has_max_restarts() ? workers.max_restarts() : usual)) {
    const std::string count =
        failures == 1 ? "" : absl::StrCat(" (", failures, " attempts failed)");
    return Outcome{v1::JOB_STATE_FAILED, failure.cause() + count, failure.traceback()};
  }
  event_log_.Warn(failure.cause(), now, failure.traceback());
  start_after_ = started_at_ + kLeastTimeBetweenStarts;
  return std::nullopt;
}

std::string Gang::WaitingFor(absl::Time now) const {
  if (!trainers_.empty()) return job_.gang().stop_signal() == 0 ? "" : "its processes to stop";
  if (now < start_after_) return "the pause after a failed trainer";
  const v1::WorkersSpec& workers = job_.spec().workers();
  return absl::StrCat(
      "free slots: it needs ", Least(),
      workers.has_per_node() ? absl::StrCat(", with ", workers.per_node(), " on each node") : "");
}

int Gang::Least() const {
  const v1::WorkersSpec& workers = job_.spec().workers();
  int least = workers.min();
  while (least < workers.max() && LargestSize(workers, least) == 0) ++least;
  return least;
}

int Gang::Usable(int slots) const {
  const int per_node = job_.spec().workers().per_node();
  if (per_node == 0) return slots;
  return slots < per_node ? 0 : per_node;
}

std::vector<Offer> Gang::Choose(std::vector<Offer> offers, absl::Time now) {
  std::map<WorkerId, int> slots;
  for (const Offer& offer : offers) slots[offer.worker] = static_cast<int>(offer.slots.size());
  for (const auto& [id, trainer] : trainers_) ++slots[trainer.worker];
  int usable = 0;
  for (const auto& [worker, count] : slots) usable += Usable(count);
  const int size = LargestSize(job_.spec().workers(), usable);

  GangRecord& gang = *job_.mutable_gang();
  if (!trainers_.empty()) {
    // One that has begun to finish is left to, and one that may recover in place will grow so.
    if (size <= gang.size() || !gang.confirmed() || !whole() ||
        std::ssize(trainers_) < gang.size()) {
      larger_since_.reset();
    } else if (larger_since_ = larger_since_.value_or(now); now >= *larger_since_ + kTimeToSettle) {
      Excuse(absl::StrCat("there is room for ", size, " trainers"));
    }
    return {};
  }
  if (size == 0 || now < start_after_) return {};

  for (int left = size; Offer& offer : offers) {
    offer.slots.resize(std::min(left, Usable(static_cast<int>(offer.slots.size()))));
    left -= static_cast<int>(offer.slots.size());
  }
  std::erase_if(offers, [](const Offer& offer) { return offer.slots.empty(); });
  GangRecord next;
  next.set_confirmed(gang.confirmed());
  next.set_number(gang.number() + 1);
  next.set_start_reason(gang.number() == 0 ? "the job started" : gang.start_reason());
  next.set_size(size);
  next.set_nodes(static_cast<int32_t>(offers.size()));
  gang = std::move(next);
  slots_.clear();
  started_at_ = now;
  failed_at_ = larger_since_ = std::nullopt;
  return offers;
}

void Gang::Instruct(const Trainer& trainer, v1::Assignment& assignment) const {
  const GangRecord& gang = job_.gang();
  const v1::JobSpec& spec = job_.spec();
  const TrainerRecord& place = trainer.record;
  auto& environment = *assignment.mutable_environment();
  for (const auto& [name, number] : std::initializer_list<std::pair<const char*, int64_t>>{
           {"RANK", place.rank()},
           {"ROLE_RANK", place.rank()},
           {"WORLD_SIZE", gang.size()},
           {"ROLE_WORLD_SIZE", gang.size()},
           {"LOCAL_RANK",
            std::ranges::find(place.local_slots(), place.slot()) - place.local_slots().begin()},
           {"LOCAL_WORLD_SIZE", place.local_slots_size()},
           {"GROUP_RANK", place.node_rank()},
           {"GROUP_WORLD_SIZE", gang.nodes()},
           {"TORCHELASTIC_RESTART_COUNT", gang.number() - 1},
           {"TORCHELASTIC_MAX_RESTARTS", spec.workers().max_restarts()}}) {
    environment[name] = absl::StrCat(number);
  }
  const v1::TorchrunSpec& torchrun = spec.torchrun();
  environment["ROLE_NAME"] = torchrun.role().empty() ? "default" : torchrun.role();
  environment["TORCHELASTIC_RUN_ID"] = torchrun.rdzv_id().empty() ? job_.id() : torchrun.rdzv_id();
  // Rank 0 hosts the store, so that a new start finds nothing of the last one's.
  environment["TORCHELASTIC_USE_AGENT_STORE"] = "False";
  environment["TORCHELASTIC_SIGNALS_TO_HANDLE"] = "SIGTERM,SIGINT,SIGHUP,SIGQUIT";
  if (place.rank() == 0) {
    assignment.set_hosts_store(true);
    assignment.set_master_port(torchrun.master_port());
  } else {
    environment["MASTER_ADDR"] = gang.master_address();
    environment["MASTER_PORT"] = absl::StrCat(gang.master_port());
  }
  *assignment.mutable_local_slots() = place.local_slots();
  if (gang.number() > 1) assignment.mutable_command()->MergeFrom(spec.restart_args());
  assignment.set_needs_lease(true);
  assignment.set_stop_signal(gang.stop_signal());
  assignment.set_grace(absl::ToDoubleSeconds(GraceOf(spec)));
}

}  // namespace lockstep::coordinator
