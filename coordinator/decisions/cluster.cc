#include "coordinator/decisions/cluster.h"

#include <algorithm>
#include <filesystem>
#include <numeric>
#include <ranges>
#include <tuple>

#include "common/code.h"
#include "common/job_spec.h"
#include "common/protocol.h"
#include "common/status.h"

namespace lockstep::coordinator {
namespace {

constexpr int kMaxSlots = 4096;

std::filesystem::path CheckpointFolder(const v1::JobSpec& spec) {
  return (std::filesystem::path(spec.checkpoint().dir()) / "").lexically_normal();
}

std::string StateOf(const Node& node, int used_slots) {
  if (node.lost) return "lost";
  if (node.open()) return "ready";
  return used_slots > 0 ? "draining" : "drained";
}

void MarkUsed(const Job& job, std::map<std::string, std::vector<int>>& free) {
  for (const auto& [id, trainer] : job.trainers()) {
    if (const auto slots = free.find(trainer.record.worker()); slots != free.end()) {
      std::erase(slots->second, trainer.record.slot());
    }
  }
}

}  // namespace

void Cluster::Load(JobRecord record, ProgressRecord progress, absl::Time now) {
  for (const TrainerRecord& trainer : record.trainers()) {
    nodes_.try_emplace(trainer.worker(), Node{.name = trainer.node(),
                                              .device = record.device(),
                                              .last_heard = now,
                                              .live_since = now});
  }
  auto& job = jobs_[record.id()];
  job = std::make_unique<Job>(std::move(record), std::move(progress), timeouts_, now);
  history_.push_back(job.get());
  if (job->finished()) return;
  active_.push_back(job.get());
  if (job->record().has_gang()) gangs_.insert(job.get());
}

absl::Status Cluster::Submit(const std::string& id, const v1::SubmitJobRequest& request,
                             absl::Time now) {
  JobRecord record;
  *record.mutable_spec() = request.spec();
  if (const auto fault = CompleteJobSpec(*record.mutable_spec())) return BadInput(fault->message);
  RETURN_IF_ERROR(CheckCode(request.code()));
  if (request.has_code() &&
      (record.spec().command().empty() || !record.spec().working_dir().empty())) {
    return BadInput("code goes only with a command that has no working_dir");
  }
  if (!RecoversInPlace(record.spec())) {
    record.mutable_gang()->set_confirmed(record.spec().recovery() == "restart");
  }
  // A script for torchrun saves wherever it likes.
  if (!record.gang().confirmed()) RETURN_IF_ERROR(CheckFolderIsFree(record.spec(), nullptr));
  record.set_id(id);
  record.set_fresh(request.fresh());
  record.set_has_code(!request.code().entries().empty());
  if (record.has_code()) new_code_[id] = request.code().SerializeAsString();
  record.set_submit_time(UnixSeconds(now));
  Load(std::move(record), {}, now);
  return absl::OkStatus();
}

absl::Status Cluster::CheckFolderIsFree(const v1::JobSpec& spec, const Job* asking) const {
  for (const Job* other : active_) {
    if (other != asking && !other->finished() && !gangs_.contains(other) &&
        CheckpointFolder(other->record().spec()) == CheckpointFolder(spec)) {
      return absl::FailedPreconditionError(
          absl::StrCat("job ", other->record().id(), " is still using the checkpoint folder ",
                       spec.checkpoint().dir(), "; cancel it, or set another checkpoint.dir"));
    }
  }
  return absl::OkStatus();
}

Job* Cluster::Find(const std::string& id) {
  const auto found = jobs_.find(id);
  return found == jobs_.end() ? nullptr : found->second.get();
}

absl::StatusOr<Job*> Cluster::Resolve(const std::string& id_or_name) {
  if (Job* job = Find(id_or_name)) return job;
  for (Job* job : std::views::reverse(history_)) {
    if (job->record().spec().name() == id_or_name) return job;
  }
  return absl::NotFoundError(
      absl::StrCat("no job has the id or name '", id_or_name, "'; 'lockstep status' lists them"));
}

std::string Cluster::UniqueName(const std::string& wanted) const {
  std::string name = wanted;
  const auto taken = [&](const auto& entry) {
    const Node& node = entry.second;
    return node.name == name && !node.lost && (node.connected || node.slots == 0);
  };
  for (int n = 2; std::ranges::any_of(nodes_, taken); ++n) name = absl::StrCat(wanted, "-", n);
  return name;
}

absl::Status Cluster::OnWorkerRequest(const v1::AttachWorkerRequest& request, absl::Time now) {
  if (request.worker().empty() || request.name().empty() || request.slots() < 1 ||
      request.slots() > kMaxSlots || (request.device() != "cpu" && request.device() != "cuda")) {
    return BadInput("a worker needs an id, a name, the device cpu or cuda, and 1 to ", kMaxSlots,
                    " slots");
  }
  if (!nodes_.contains(request.worker())) {
    Node node{.name = UniqueName(request.name()), .live_since = now};
    nodes_.emplace(request.worker(), std::move(node));
  }
  Node& node = nodes_.at(request.worker());
  if (std::exchange(node.lost, false)) node.live_since = now;
  if (node.slots == 0) node.closed = request.closed();
  node.device = request.device();
  node.slots = request.slots();
  node.draining = request.draining();
  node.connected = true;
  node.last_heard = now;
  for (const v1::TrainerProcess& process : request.processes()) {
    for (Job* job : active_) job->OnProcess(process, now);
  }
  return absl::OkStatus();
}

absl::Status Cluster::Drain(const std::string& name, bool undo) {
  for (auto& [worker, node] : nodes_) {
    if (node.name != name || !node.connected || node.lost) continue;
    node.closed = !undo;
    nodes_changed_ = true;
    return absl::OkStatus();
  }
  return absl::NotFoundError(
      absl::StrCat("no connected worker is called '", name, "'; 'lockstep status' lists them"));
}

void Cluster::OnWorkerDisconnect(const std::string& worker) {
  if (const auto node = nodes_.find(worker); node != nodes_.end()) node->second.connected = false;
}

void Cluster::WatchNodes(absl::Time now) {
  const FreeSlots free = FindFreeSlots();
  std::erase_if(nodes_, [&](auto& entry) {
    const Node& node = entry.second;
    const bool left =
        node.draining && !node.connected && std::ssize(free.at(entry.first)) == node.slots;
    return left || now - node.last_heard > timeouts_.forget;
  });
  for (auto& [worker, node] : nodes_) node.lost = now - node.last_heard > timeouts_.heartbeat;
}

Cluster::FreeSlots Cluster::FindFreeSlots() const {
  FreeSlots free;
  for (const auto& [worker, node] : nodes_) {
    std::vector<int>& slots = free[worker];
    slots.resize(node.slots);
    std::iota(slots.begin(), slots.end(), 0);
  }
  for (const Job* job : active_) MarkUsed(*job, free);
  return free;
}

void Cluster::Grow(Job& job, FreeSlots& free, absl::Time now) const {
  for (const std::string_view device : {"cuda", "cpu"}) {
    const bool has_device = !job.trainers().empty() || job.record().gang().number() > 0;
    if (has_device && job.record().device() != device) continue;
    std::vector<Offer> offers;
    for (const auto& [worker, node] : nodes_) {
      if (node.device == device && node.connected && !node.lost && node.open() &&
          job.Accepts(worker, now)) {
        offers.push_back({worker, &node, free.at(worker)});
        std::erase_if(offers.back().slots, [&](int slot) {
          return std::ranges::any_of(gangs_, [&](const Job* gang) {
            return gang != &job && gang->Holds(worker, slot, now);
          });
        });
      }
    }
    // The emptiest first, so that a job spans few nodes.
    std::ranges::sort(offers, {}, [](const Offer& offer) {
      return std::tuple(-std::ssize(offer.slots), offer.node->name);
    });
    job.Take(std::move(offers), now);
  }
  MarkUsed(job, free);
}

Cluster::Effects Cluster::Advance(absl::Time now) {
  // If the coordinator itself stood still, the silence it sees is its own.
  if (now - std::exchange(last_advance_, now) > timeouts_.heartbeat / 2) {
    for (auto& [worker, node] : nodes_) {
      if (!node.lost) node.last_heard = node.live_since = now;
    }
    for (Job* job : active_) job->ExcuseSilence(now);
  }
  WatchNodes(now);
  for (Job* job : active_) {
    // Only now is it known to need its checkpoint folder.
    if (!job->record().has_gang() && gangs_.erase(job) > 0 && !job->finished()) {
      const absl::Status free = CheckFolderIsFree(job->record().spec(), job);
      if (!free.ok()) job->Fail(std::string(free.message()), now);
    }
    job->Advance(nodes_, now);
    if (job->finished()) gangs_.erase(job);
  }

  FreeSlots free = FindFreeSlots();
  Effects effects{.nodes_changed = std::exchange(nodes_changed_, false)};
  for (Job* job : active_) {
    if (job->WantsSlots(now)) Grow(*job, free, now);
    if (auto changes = job->TakeChanges()) {
      if (auto code = new_code_.extract(changes->job)) changes->code = std::move(code.mapped());
      effects.changes.push_back(*std::move(changes));
    }
    if (job->TakeOrdersChanged()) effects.reordered.push_back(job->record().id());
  }
  std::erase_if(active_, [](const Job* job) { return job->finished(); });
  return effects;
}

std::map<std::string, v1::AttachWorkerResponse> Cluster::WorkerOrders() const {
  std::map<std::string, v1::AttachWorkerResponse> orders;
  for (const auto& [worker, node] : nodes_) {
    orders[worker].set_name(node.name);
    orders[worker].set_closed(node.closed);
    orders[worker].set_heartbeat_ms(timeouts_.heartbeat_interval_ms());
  }
  for (const Job* job : active_) {
    for (const auto& [id, trainer] : job->trainers()) {
      const auto found = orders.find(trainer.record.worker());
      std::optional<v1::Assignment> assignment = job->AssignmentOf(trainer);
      if (found != orders.end() && assignment)
        *found->second.add_assignments() = *std::move(assignment);
    }
  }
  return orders;
}

v1::GetStatusResponse Cluster::Describe() const {
  v1::GetStatusResponse status;
  for (const Job* job : history_) *status.add_jobs() = job->Describe(last_advance_);
  const FreeSlots free = FindFreeSlots();
  for (const auto& [worker, node] : nodes_) {
    v1::NodeStatus& row = *status.add_nodes();
    row.set_name(node.name);
    row.set_device(node.device);
    row.set_slots(node.slots);
    row.set_used_slots(node.slots - static_cast<int>(free.at(worker).size()));
    row.set_state(StateOf(node, row.used_slots()));
  }
  std::sort(status.mutable_nodes()->begin(), status.mutable_nodes()->end(),
            [](const v1::NodeStatus& a, const v1::NodeStatus& b) { return a.name() < b.name(); });
  return status;
}

}  // namespace lockstep::coordinator
