#include "worker/protocol/trainer_protocol.h"

#include <algorithm>
#include <utility>

#include <absl/log/absl_check.h>
#include <absl/log/absl_log.h>
#include <absl/strings/str_cat.h>

#include "common/base/hash.h"
#include "common/base/messages.h"
#include "common/base/text.h"

namespace lockstep::engine {
namespace {

using Action = TrainerProtocol::Action;

// A difference that never reaches the parameters is found within so many steps.
constexpr int64_t kStepsBetweenComparisons = 1000;

}  // namespace

TrainerProtocol::TrainerProtocol(Reporter& reporter) : reporter_(reporter) {
  // An empty digest tells the coordinator that this trainer is of a release that sends digests.
  reporter_.Update([](v1::TrainerStatus& status) { status.mutable_digest(); });
  Report(v1::PHASE_STARTING);
}

std::optional<TransferRole> TrainerProtocol::transfer_role() const {
  if (!assignment_.has_source_rank()) return std::nullopt;
  if (assignment_.receives()) {
    return holds_state_ ? TransferRole::kReceiveStaged : TransferRole::kReceiveInPlace;
  }
  return assignment_.source_rank() == assignment_.rank() ? TransferRole::kSend
                                                         : TransferRole::kStandBy;
}

bool TrainerProtocol::HasUnusedLease(const v1::TrainerOrders& orders) const {
  const std::string& lease = orders.checkpoints().lease();
  return !lease.empty() && lease != used_lease_.str();
}

Action TrainerProtocol::Start(const v1::TrainerOrders& orders) {
  ABSL_CHECK(!epoch_);
  if (!orders.has_restore()) return orders.has_epoch() ? Action::kProceed : Action::kWait;
  return orders.restore().expected() != lacked_ ? Action::kRestore : Action::kWait;
}

Action TrainerProtocol::NextStep(const v1::TrainerOrders& orders, int64_t last_step,
                                 const RequestedSave& save) {
  ABSL_CHECK(epoch_);
  std::optional<Action> action;
  while (!action) {
    ABSL_CHECK(holds_state_ || !IsMember());
    switch (stage_) {
      case Stage::kOutside:
        action = WhileOutside();
        break;
      case Stage::kHalted:
        action = WhileHalted(orders);
        break;
      case Stage::kJoining:
        ABSL_LOG(FATAL) << "kJoin must be answered with OnJoined(), OnGroupFailed() or GiveUp()";
      case Stage::kStepping:
        // A call of `save` between two passes waits for the step's end.
        action = WhileStepping(orders, last_step, position_.passes() == 0 ? save : std::nullopt);
        break;
      case Stage::kAwaitingSave:
        ABSL_CHECK(save);
        action = WhileAwaitingSave(orders, *save);
        break;
      case Stage::kAtBarrier:
        action = WhileAtBarrier(orders);
        break;
    }
  }
  return *action;
}

Action TrainerProtocol::Finish(const v1::TrainerOrders& orders) {
  if (digest_unsent_) return Action::kSendDigest;
  return holds_state_ && orders.finished() ? Action::kProceed : WhileIdle(orders);
}

std::optional<Action> TrainerProtocol::WhileOutside() {
  if (digest_unsent_) return Action::kSendDigest;
  agreed_ = {};
  stage_ = Stage::kHalted;
  Report(v1::PHASE_HALTED);
  return std::nullopt;
}

std::optional<Action> TrainerProtocol::WhileHalted(const v1::TrainerOrders& orders) {
  if (digest_unsent_) return Action::kSendDigest;
  if (orders.seat().generation() <= assignment_.generation()) {
    if (orders.epoch() <= epoch_) return WhileIdle(orders);
    DiscardState();
    return Action::kProceed;
  }
  assignment_ = orders.seat();
  group_error_.clear();
  abandoned_step_ = 0;
  unreachable_.clear();
  if (orders.halt() == v1::HALT_NOW || assignment_.position().epoch() != epoch_) {
    stage_ = Stage::kOutside;
    return std::nullopt;
  }
  stage_ = Stage::kJoining;
  Report(v1::PHASE_JOINING);
  return Action::kJoin;
}

std::optional<Action> TrainerProtocol::WhileStepping(const v1::TrainerOrders& orders,
                                                     int64_t last_step, const RequestedSave& save) {
  if (const std::optional<Action> action = AfterStep(orders)) return action;
  const bool steps_remain = position_.step() < last_step;
  // A checkpoint needs every member's digest. The others may not have called `save`, and are then
  // in the next step, from which they send no digest, not even one that they have begun.
  if (save && steps_remain && (!HasCompared() || (digest_unsent_ && !agreed_.halt))) {
    requests_ = {.interrupt = true};
    return Action::kRunStep;
  }
  if (save || !steps_remain) {
    if (const std::optional<Action> action = CompleteDigest()) return action;
    stage_ = save ? Stage::kAwaitingSave : Stage::kAtBarrier;
    Report(save ? v1::PHASE_TRAINING : v1::PHASE_AT_BARRIER);
    return std::nullopt;
  }
  if (agreed_.halt) {
    stage_ = Stage::kOutside;
    return std::nullopt;
  }
  requests_ = ChooseRequests(orders);
  return Action::kRunStep;
}

// Going on at once would risk the state that was asked for, as the next step overwrites it.
std::optional<Action> TrainerProtocol::WhileAwaitingSave(const v1::TrainerOrders& orders,
                                                         const std::set<std::string>& tags) {
  if (orders.has_saved() && Same(orders.saved().position(), position_) &&
      std::ranges::includes(orders.saved().tags(), tags)) {
    stage_ = Stage::kStepping;
    Report(v1::PHASE_TRAINING);
    return Action::kClearSaveRequest;
  }
  if (orders.halt() == v1::HALT_NOW) {
    stage_ = Stage::kOutside;
    return std::nullopt;
  }
  return HasUnusedLease(orders) ? Action::kSave : Action::kWait;
}

std::optional<Action> TrainerProtocol::WhileAtBarrier(const v1::TrainerOrders& orders) {
  if (orders.barriers_passed() > position_.epoch()) {
    stage_ = Stage::kStepping;
    return Action::kProceed;
  }
  if (orders.halt() == v1::HALT_UNSPECIFIED) return Action::kWait;
  stage_ = Stage::kOutside;
  return std::nullopt;
}

std::optional<Action> TrainerProtocol::AfterStep(const v1::TrainerOrders& orders) {
  if (digest_awaited_) {
    if (const std::optional<Action> action = CompleteDigest()) return action;
    digest_awaited_ = false;
  }
  // This digest is sent after the next step, by when a GPU has computed it without being waited
  // for.
  if (std::exchange(digest_due_, false) && !HasCompared()) return Action::kBeginDigest;
  if (save_due_) {
    if (HasUnusedLease(orders)) return Action::kSave;
    if (std::exchange(may_await_lease_, false)) return Action::kAwaitLease;
    save_due_ = false;
    save_put_off_ = true;
  }
  return std::nullopt;
}

std::optional<Action> TrainerProtocol::CompleteDigest() const {
  if (digest_unsent_) return Action::kSendDigest;
  if (!HasCompared()) return Action::kBeginDigest;
  return std::nullopt;
}

Action TrainerProtocol::WhileIdle(const v1::TrainerOrders& orders) const {
  if (!holds_state_) return Action::kWait;
  if (orders.compare() && !HasCompared()) return Action::kBeginDigest;
  return orders.checkpoints().save_now() && HasUnusedLease(orders) ? Action::kSave : Action::kWait;
}

StepRequests TrainerProtocol::ChooseRequests(const v1::TrainerOrders& orders) const {
  const int64_t step = position_.step() + 1;
  const int64_t save_interval = orders.checkpoints().every_steps();
  return {.halt = orders.halt() != v1::HALT_UNSPECIFIED,
          .compare = !compared_at_ || saved_uncompared_ || step % kStepsBetweenComparisons == 0 ||
                     (save_interval > 0 && step % save_interval == 0)};
}

void TrainerProtocol::BeginEpoch(int64_t epoch) {
  ABSL_CHECK(!epoch_ || epoch > *epoch_);
  epoch_ = epoch;
  position_.set_epoch(epoch);
  Report(v1::PHASE_BETWEEN_STEPS);
}

void TrainerProtocol::BeginSteps() {
  if (IsMember()) Report(v1::PHASE_TRAINING);
}

void TrainerProtocol::CommitPass() {
  ABSL_CHECK(stage_ == Stage::kStepping && holds_state_);
  position_.set_passes(position_.passes() + 1);
  // A planned halt waits for the step's end. The next pass asks for it again.
  agreed_ = {};
}

void TrainerProtocol::CommitStep(v1::Event event, const v1::TrainerOrders& orders) {
  ABSL_CHECK(stage_ == Stage::kStepping && holds_state_);
  ABSL_CHECK(event.has_step() || event.has_skipped());
  position_.set_step(position_.step() + 1);
  position_.clear_passes();
  skipped_in_a_row_ = event.has_skipped() ? skipped_in_a_row_ + 1 : 0;
  const auto locate = [&](auto& step) {
    step.set_generation(assignment_.generation());
    step.set_step(position_.step());
    step.set_epoch(position_.epoch());
  };
  if (event.has_step()) {
    locate(*event.mutable_step());
    event.mutable_step()->set_world_size(assignment_.world_size());
  } else {
    locate(*event.mutable_skipped());
  }
  reporter_.ReportStep(std::move(event));

  digest_due_ = agreed_.compare || agreed_.halt;
  // A job that resumed from an untrained model would not know that its earlier steps were skipped.
  if (skipped_in_a_row_ >= position_.step()) return;
  // Only the owner of the checkpoint folder is given an interval.
  const int64_t interval = orders.checkpoints().every_steps();
  save_due_ = interval > 0 && (save_put_off_ || position_.step() % interval == 0);
  may_await_lease_ = !std::exchange(save_put_off_, false);
}

void TrainerProtocol::EndSteps(int64_t samples) {
  epoch_samples_ = samples;
  Report(v1::PHASE_BETWEEN_STEPS);
}

int64_t TrainerProtocol::NextEpoch(const v1::TrainerOrders& orders) const {
  ABSL_CHECK(epoch_);
  return holds_state_ ? *epoch_ + 1 : std::max(*epoch_ + 1, orders.epoch());
}

void TrainerProtocol::EndLoop() {
  // A state that was restored at the job's end has entered no epoch, and keeps its position.
  if (epoch_) position_.set_closed(true);
  Report(holds_state_ ? v1::PHASE_AT_END : v1::PHASE_BETWEEN_STEPS);
}

void TrainerProtocol::GiveUp() {
  DiscardState();
  reporter_.Update([](v1::TrainerStatus& status) { status.set_gave_up(true); });
}

void TrainerProtocol::OnRestoreLacking(const v1::Restore& order) {
  lacked_ = order.expected();
  reporter_.Update([&](v1::TrainerStatus& status) { status.set_lacks(order.expected()); });
}

void TrainerProtocol::OnRestoreFailed(std::string_view cause) {
  reporter_.Update([&](v1::TrainerStatus& status) { status.set_restore_error(ValidUtf8(cause)); });
}

void TrainerProtocol::OnRestored(const v1::Restored& report,
                                 const std::optional<v1::Position>& held) {
  if (held) OnRestoreLoaded(*held);
  reporter_.Update([&](v1::TrainerStatus& status) {
    *status.mutable_restored() = report;
    status.clear_restore_error();
  });
}

void TrainerProtocol::OnRestoreLoaded(const v1::Position& position) {
  ABSL_CHECK(!holds_state_);
  holds_state_ = true;
  position_ = position;
}

void TrainerProtocol::OnJoined(const JoinReport& report) {
  ABSL_CHECK(stage_ == Stage::kJoining);
  reporter_.Update([&](v1::TrainerStatus& status) {
    if (assignment_.receives()) status.mutable_digest()->Clear();
    status.set_transfer_bytes(report.transfer_bytes);
    status.set_transfer_seconds(report.transfer_seconds);
    status.set_warning(ValidUtf8(report.warning));
  });
  holds_state_ = true;
  position_ = assignment_.position();
  state_generation_ = assignment_.generation();
  compared_at_.reset();
  stage_ = Stage::kStepping;
  Report(v1::PHASE_TRAINING);
}

void TrainerProtocol::OnGroupFailed(std::string_view cause, std::vector<int> unreachable) {
  ABSL_CHECK(stage_ == Stage::kJoining || stage_ == Stage::kStepping);
  if (IsMember()) abandoned_step_ = position_.step() + 1;
  group_error_ = ValidUtf8(cause);
  unreachable_ = std::move(unreachable);
  stage_ = Stage::kOutside;
}

bool TrainerProtocol::OnReduced(StepRequests agreed) {
  ABSL_CHECK(stage_ == Stage::kStepping);
  digest_awaited_ = agreed.interrupt;
  if (!agreed.interrupt) agreed_ = agreed;
  return !agreed.interrupt;
}

void TrainerProtocol::OnDrift(std::string_view subject) {
  reporter_.Update([&](v1::TrainerStatus& status) {
    status.mutable_drift()->set_step(position_.step());
    status.mutable_drift()->set_subject(ValidUtf8(subject));
  });
  DiscardState();
}

void TrainerProtocol::OnDigestBegun() {
  ABSL_CHECK(holds_state_ && !digest_unsent_);
  compared_at_ = position_;
  digest_unsent_ = true;
  saved_uncompared_ = false;
}

void TrainerProtocol::OnDigest(const std::map<std::string, uint64_t>& pieces) {
  ABSL_CHECK(digest_unsent_ && compared_at_);
  digest_unsent_ = false;
  v1::StateDigest digest;
  *digest.mutable_position() = *compared_at_;
  Hasher whole;
  for (const auto& [name, hash] : pieces) {
    (*digest.mutable_pieces())[ValidUtf8(name)] = hash;
    whole.Add(absl::StrCat(name, hash));
  }
  reporter_.Update([&](v1::TrainerStatus& status) {
    *status.mutable_digest() = std::move(digest);
    status.set_state_hash(whole.Hex());
  });
}

void TrainerProtocol::OnSaveBegun(const v1::CheckpointOrders& orders) {
  ABSL_CHECK(holds_state_);
  ABSL_CHECK_NE(orders.lease(), used_lease_.str()) << "a lease is good for one checkpoint";
  used_lease_ = LeaseId(orders.lease());
  save_due_ = false;
  save_put_off_ = false;
  saved_uncompared_ = !HasCompared();
}

// A lone member has nobody to differ from.
bool TrainerProtocol::HasCompared() const {
  return (IsMember() && assignment_.world_size() == 1) ||
         (compared_at_ && Same(*compared_at_, position_));
}

void TrainerProtocol::DiscardState() {
  holds_state_ = false;
  stage_ = Stage::kOutside;
  Report(v1::PHASE_BETWEEN_STEPS);
}

void TrainerProtocol::Report(v1::Phase phase) {
  reporter_.Update([&](v1::TrainerStatus& status) {
    status.set_phase(phase);
    status.set_awaits_save(phase == v1::PHASE_TRAINING && stage_ == Stage::kAwaitingSave);
    if (epoch_) status.set_epoch(*epoch_);
    status.clear_holding();
    if (holds_state_) {
      status.mutable_holding()->set_generation(state_generation_);
      *status.mutable_holding()->mutable_position() = position_;
    }
    if (phase == v1::PHASE_HALTED) status.set_halted_after(assignment_.generation());
    status.set_group_error(group_error_);
    status.set_epoch_samples(epoch_samples_);
    status.set_abandoned_step(abandoned_step_);
    status.mutable_unreachable()->Assign(unreachable_.begin(), unreachable_.end());
  });
}

}  // namespace lockstep::engine
