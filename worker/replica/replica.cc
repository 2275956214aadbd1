#include "worker/replica/replica.h"

#include <utility>

#include <absl/debugging/leak_check.h>
#include <absl/log/absl_check.h>
#include <absl/log/absl_log.h>
#include <absl/time/clock.h>

#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/changes.h"
#include "common/net/protocol.h"
#include "worker/collective/errors.h"
#include "worker/replica/transfer.h"
#include "worker/runtime/activity.h"
#include "worker/runtime/failure.h"

namespace lockstep::engine {
namespace {

constexpr absl::Duration kRestoreRetryDelay = absl::Seconds(1);

// When a checkpoint is due while the previous one is still being written, training waits this long
// for it. That keeps checkpoints on their steps in a job whose steps are faster than its disk.
constexpr absl::Duration kLeasePatience = absl::Seconds(1);

}  // namespace

Replica::Replica(State& state, std::unique_ptr<CoordinatorClient> coordinator, Options options)
    : state_(state),
      options_(std::move(options)),
      coordinator_(std::move(coordinator)),
      protocol_(*coordinator_),
      checkpoint_writer_(*coordinator_, options_.fingerprint),
      groups_(options_.backend, options_.uses_all_to_all) {
  coordinator_->Listen([this](const v1::TrainerOrders& orders) {
    checkpoint_writer_.OnOrders(orders);
    groups_.EndGenerationsUpTo(LastEndedGeneration(orders));
  });
}

Replica::~Replica() {
  coordinator_->Listen(nullptr);
  // The job waits for whatever the program does after its loop, so the heartbeats must go on.
  if (finished_) absl::IgnoreLeak(coordinator_.release());
}

bool Replica::IsLeader() const {
  // Until a checkpoint is loaded, the model here is not the job's.
  return !restoration_.checkpoint && coordinator_->orders()->leads();
}

Replica::StartingPoint Replica::Start(const JobPlan& plan) {
  coordinator_->Update([newest = InspectCheckpointFolder()](v1::TrainerStatus& status) {
    *status.mutable_sees() = newest;
  });
  for (CheckpointFinder finder;;) {
    BeginActivity(v1::ACTIVITY_WAITING);
    const auto [action, orders] = coordinator_->AwaitAction(
        [&](const v1::TrainerOrders& newest) { return protocol_.Start(newest); });
    if (action == Action::kProceed)
      return {orders->epoch(), orders->shuffle_version(), orders->origin()};
    ABSL_CHECK(action == Action::kRestore);
    absl::StatusOr<Restoration> found = finder.Find(orders->restore(), options_.fingerprint, plan);
    if (found.ok() && !found->lacking) return Adopt(*std::move(found), orders->restore(), plan);
    if (found.ok()) {
      protocol_.OnRestoreLacking(orders->restore());
    } else if (absl::IsUnavailable(found.status())) {
      ABSL_VLOG(1) << LogPrefix()
                   << "the restore will be tried again: " << Printable(found.status().message());
      protocol_.OnRestoreFailed(found.status().message());
      absl::SleepFor(kRestoreRetryDelay);
    } else {
      FailJob(std::string(found.status().message()));
    }
  }
}

Replica::StartingPoint Replica::Adopt(Restoration found, const v1::Restore& order,
                                      const JobPlan& plan) {
  restoration_ = std::move(found);
  v1::Restored& report = restoration_.report;
  v1::Position position = report.checkpoints().empty() ? report.source().position()
                                                       : report.checkpoints().rbegin()->position();
  if (restoration_.init_from) LoadInitialWeights(order);
  ABSL_VLOG(1) << LogPrefix() << "restores run " << report.run() << " at step " << position.step();

  if (restoration_.at_end) {
    LoadCheckpoint();
    report.set_epoch(position.epoch());
    protocol_.OnRestored(report, position);
    return {std::nullopt, report.shuffle_version(), report.origin()};
  }
  if (position.closed() && restoration_.ends_epoch) {
    // The code before the next epoch's steps has never run, so it has to see this state.
    LoadCheckpoint();
    position.set_epoch(position.epoch() + 1);
  } else if (position.closed() && plan.has_epochs && order.facts().contains("command")) {
    report.add_warnings(
        absl::StrCat("the job had ended within epoch ", position.epoch(),
                     ", so the code after that epoch's steps will run a second time"));
  }
  report.set_epoch(position.epoch());
  protocol_.OnRestored(report, std::nullopt);
  position.set_closed(false);
  restored_at_ = position;
  return {position.epoch(), report.shuffle_version(), report.origin()};
}

void Replica::LoadRestoredState() {
  if (!restored_at_) return;
  LoadCheckpoint();
  // The program may have added to the changes.
  if (restoration_.resumption) protocol_.OnRestored(restoration_.report, std::nullopt);
  protocol_.OnRestoreLoaded(*restored_at_);
  restored_at_.reset();
}

// The code before the first epoch's steps has never run, so it has to see these weights.
void Replica::LoadInitialWeights(const v1::Restore& order) {
  BeginActivity(v1::ACTIVITY_COPYING);
  const absl::Status loaded =
      LoadWeights(*restoration_.init_from, {order.init_skip().begin(), order.init_skip().end()},
                  state_.model());
  if (!loaded.ok()) FailJob(absl::StrCat("init_from: ", loaded.message()));
  restoration_.init_from.reset();
}

void Replica::LoadCheckpoint() {
  std::optional<checkpoint::Checkpoint>& checkpoint = restoration_.checkpoint;
  if (!checkpoint) return;
  try {
    state_.Load(ViewTensors(checkpoint->parts));
  } catch (const std::exception& error) {
    FailJob(absl::StrCat("cannot load ", checkpoint->path, ": ", collective::Summary(error)));
  }
  const int64_t step = checkpoint->manifest.step;
  checkpoint.reset();
  options_.on_loaded();
  if (restoration_.resumption) ChangeSettings(step);
}

void Replica::ChangeSettings(int64_t step) {
  Changes& changes = *restoration_.report.mutable_changes();
  if (options_.apply_changes) {
    BeginActivity(v1::ACTIVITY_USER_CODE);
    for (const auto& [name, before, after] : options_.apply_changes(*restoration_.resumption)) {
      *changes.Add() = MakeChange(step, name, before, after);
    }
  }
  if (const int more = changes.size() - kMostChangesAtOnce; more > 0) {
    changes.DeleteSubrange(kMostChangesAtOnce, more);
    *changes.Add() = MakeChange(step, absl::StrCat(more, " more"), "their old values", "new ones");
  }
}

std::optional<StepRequests> Replica::BeginStep(absl::FunctionRef<int64_t()> last_step) {
  const Action action = RunProtocol([&](const v1::TrainerOrders& orders) {
    const SaveRequest& request = state_.request();
    return protocol_.NextStep(orders, last_step(),
                              request.pending() ? std::optional(request.tags()) : std::nullopt);
  });
  return action == Action::kRunStep ? std::optional(protocol_.requests()) : std::nullopt;
}

bool Replica::EndReduction(const absl::StatusOr<StepRequests>& agreed) {
  if (unsent_digest_) SendDigest();
  if (agreed.ok()) return protocol_.OnReduced(*agreed);
  if (absl::IsDataLoss(agreed.status())) {
    ABSL_VLOG(1) << LogPrefix() << "the members differ in " << Printable(agreed.status().message());
    protocol_.OnDrift(agreed.status().message());
  } else {
    LeaveGroup(agreed.status());
  }
  return false;
}

void Replica::CommitStep(v1::Event event) {
  event.set_time(UnixSeconds(absl::Now()));
  protocol_.CommitStep(std::move(event), *coordinator_->orders());
}

void Replica::Finish() {
  ABSL_VLOG(1) << LogPrefix() << "the loop has ended at step " << position().step();
  protocol_.EndLoop();
  RunProtocol([&](const v1::TrainerOrders& orders) { return protocol_.Finish(orders); });
  finished_ = true;
}

Replica::Action Replica::RunProtocol(absl::FunctionRef<Action(const v1::TrainerOrders&)> decide) {
  while (true) {
    const auto [action, orders] = coordinator_->AwaitAction(decide);
    switch (action) {
      case Action::kJoin:
        Join();
        break;
      case Action::kBeginDigest:
        BeginDigest();
        break;
      case Action::kSendDigest:
        SendDigest();
        break;
      case Action::kSave:
        Save(orders->checkpoints());
        break;
      case Action::kAwaitLease:
        if (!coordinator_->connected()) break;
        coordinator_->Await(
            [&](const v1::TrainerOrders& newest) { return protocol_.HasUnusedLease(newest); },
            absl::Now() + kLeasePatience);
        break;
      case Action::kClearSaveRequest:
        state_.request().Clear();
        break;
      case Action::kRunStep:
      case Action::kProceed:
        return action;
      case Action::kWait:
      case Action::kRestore:
        ABSL_LOG(FATAL) << "AwaitAction() handles the one, and only Start() is given the other";
    }
  }
}

void Replica::Join() {
  std::vector<int> unreachable;
  const absl::StatusOr<TrainerProtocol::JoinReport> report = FormGroupAndTransfer(unreachable);
  if (!report.ok()) {
    LeaveGroup(report.status(), std::move(unreachable));
    return;
  }
  protocol_.OnJoined(*report);
  ABSL_VLOG(1) << LogPrefix() << "joined " << group().size() - 1 << " peers at step "
               << position().step() << ", after a transfer of " << report->transfer_bytes
               << " bytes";
  options_.on_joined(group());
  NoteStep(position().step());
}

absl::StatusOr<TrainerProtocol::JoinReport> Replica::FormGroupAndTransfer(
    std::vector<int>& unreachable) {
  const v1::Seat& assignment = protocol_.assignment();
  RETURN_IF_ERROR(groups_.Form(assignment, *coordinator_, unreachable));
  TrainerProtocol::JoinReport report{.warning = group().connection().warning};
  if (const std::optional<TransferRole> role = protocol_.transfer_role()) {
    const absl::Time start = absl::Now();
    ASSIGN_OR_RETURN(report.transfer_bytes,
                     TransferState(state_, *role, group(), assignment.source_rank()));
    if (report.transfer_bytes > 0) {
      report.transfer_seconds = absl::ToDoubleSeconds(absl::Now() - start);
    }
  }
  return report;
}

void Replica::LeaveGroup(const absl::Status& cause, std::vector<int> unreachable) {
  ABSL_VLOG(1) << LogPrefix() << "left the group after step " << position().step() << ": "
               << Printable(cause.message());
  groups_.Abort();
  const bool was_ordered = groups_.HasEnded(protocol_.assignment().generation());
  protocol_.OnGroupFailed(was_ordered ? "" : cause.message(), std::move(unreachable));
}

void Replica::BeginDigest() {
  BeginActivity(v1::ACTIVITY_COMPARING);
  unsent_digest_ = state_.Digest(options_.backend.device);
  protocol_.OnDigestBegun();
  // Only a GPU is still hashing.
  if (options_.backend.device.is_cpu()) SendDigest();
}

void Replica::SendDigest() {
  ABSL_CHECK(unsent_digest_);
  protocol_.OnDigest(unsent_digest_->Read());
  unsent_digest_.reset();
}

void Replica::Save(const v1::CheckpointOrders& orders) {
  ABSL_VLOG(1) << LogPrefix() << "saves step " << position().step() << " under the lease "
               << orders.lease();
  protocol_.OnSaveBegun(orders);
  BeginActivity(v1::ACTIVITY_COPYING);
  checkpoint_writer_.Write(orders, position(), state_.TakeSnapshot());
}

std::string Replica::LogPrefix() const {
  const v1::Seat& assignment = protocol_.assignment();
  return absl::StrCat(
      "job ", coordinator_->job(),
      assignment.generation() == 0
          ? ""
          : absl::StrCat(" generation ", assignment.generation(), " rank ", assignment.rank()),
      ": ");
}

}  // namespace lockstep::engine
