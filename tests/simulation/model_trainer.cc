#include "tests/simulation/model_trainer.h"

#include <algorithm>
#include <tuple>

#include <absl/strings/str_cat.h>

#include "common/base/messages.h"

namespace lockstep::simulation {

ModelTrainer::ModelTrainer(World& world, std::string id, int exchange_version)
    : world_(world), id_(std::move(id)), exchange_version_(exchange_version) {
  state_.bits = world.random();
  if (exchange_version > 0) status_.mutable_digest();
  Go(Place::kStarting, v1::PHASE_STARTING, v1::ACTIVITY_WAITING);
}

v1::AttachTrainerRequest ModelTrainer::Compose() {
  std::erase_if(steps_, [&](const v1::Event& event) {
    return event.step().step() <= orders_.recorded_step();
  });
  v1::AttachTrainerRequest request;
  request.set_trainer(id_);
  request.mutable_definition()->set_total_steps(kTotalSteps);
  request.mutable_definition()->set_micro_batches(3);
  request.mutable_definition()->set_global_batch(3);
  request.mutable_definition()->set_exchange_version(exchange_version_);
  *request.mutable_status() = status_;
  *request.mutable_pulse() = pulse_;
  if (seat_.rank() == 0 || status_.phase() != v1::PHASE_TRAINING) {
    request.mutable_steps()->Assign(steps_.begin(), steps_.end());
  }
  composed_ = status_.sequence();
  return request;
}

void ModelTrainer::Die() {
  if (seat_.generation() > 0) world_.groups[seat_.generation()].broken = true;
}

void ModelTrainer::Go(Place place, v1::Phase phase, v1::Activity activity) {
  place_ = place;
  pulse_.set_activity(activity);
  pulse_.set_beats(pulse_.beats() + 1);
  // As in the engine, the position is not reported step by step.
  if (phase == v1::PHASE_TRAINING && status_.phase() == phase) return;
  status_.set_phase(phase);
  status_.clear_holding();
  if (holding_) *status_.mutable_holding() = *holding_;
  if (phase == v1::PHASE_HALTED) status_.set_halted_after(seat_.generation());
  Touch();
}

void ModelTrainer::Move() {
  if (world_.OneIn(2)) MoveSaver();
  switch (place_) {
    case Place::kStarting:
      return Start();
    case Place::kBeforeSteps:
      return BeforeSteps();
    case Place::kHalted:
      return TakeSeat();
    case Place::kJoining:
      return Join();
    case Place::kBoundary:
      return Boundary();
    case Place::kReducing:
      return Reduce();
    case Place::kBody:
      return Body();
    case Place::kBarrier:
      return Barrier();
    case Place::kEvaluating:
      return Evaluate();
    case Place::kEnd:
      return End();
    case Place::kExited:
      return;
  }
}

void ModelTrainer::Start() {
  if (orders_.has_restore()) {
    Restore();
  } else if (orders_.has_epoch()) {
    EnterEpoch(orders_.epoch());
  }
}

void ModelTrainer::Restore() {
  for (const v1::CheckpointRef& committed : orders_.restore().committed()) {
    if (const auto found = world_.disk.find(committed.lease()); found != world_.disk.end()) {
      found->second.marked = true;
    }
  }
  std::vector<ModelCheckpoint> found;
  for (const auto& [lease, checkpoint] : world_.disk) {
    if (checkpoint.marked) found.push_back(checkpoint);
  }
  std::ranges::sort(found, {}, [](const ModelCheckpoint& checkpoint) {
    const v1::Position& position = checkpoint.reference.position();
    return std::tuple(position.step(), position.epoch(), position.closed(), checkpoint.order);
  });
  v1::Restored& report = *status_.mutable_restored();
  report.set_run(1);
  restored_ = {v1::Position(), state_};
  for (const ModelCheckpoint& checkpoint : found) {
    restored_ = {(*report.add_checkpoints() = checkpoint.reference).position(), checkpoint.state};
  }
  report.set_epoch(restored_->first.epoch());
  if (!restored_->first.closed()) return EnterEpoch(report.epoch());
  state_ = restored_->second;
  *holding_.emplace().mutable_position() = restored_->first;
  Go(Place::kEnd, v1::PHASE_AT_END, v1::ACTIVITY_WAITING);
}

void ModelTrainer::EnterEpoch(int64_t epoch) {
  if (epoch >= kEpochs) {
    if (holding_) holding_->mutable_position()->set_closed(true);
    return Go(Place::kEnd, holding_ ? v1::PHASE_AT_END : v1::PHASE_BETWEEN_STEPS,
              v1::ACTIVITY_WAITING);
  }
  status_.set_epoch(epoch);
  if (holding_) holding_->mutable_position()->set_epoch(epoch);
  Go(Place::kBeforeSteps, v1::PHASE_BETWEEN_STEPS, v1::ACTIVITY_USER_CODE);
}

void ModelTrainer::BeforeSteps() {
  if (restored_) {
    *holding_.emplace().mutable_position() = restored_->first;
    state_ = restored_->second;
    restored_.reset();
  }
  if (!seated_) return LeaveSeat(/*abort=*/false);
  Go(Place::kBoundary, v1::PHASE_TRAINING, v1::ACTIVITY_LOADING);
}

void ModelTrainer::LeaveSeat(bool abort) {
  if (abort) Die();
  seated_ = halt_agreed_ = false;
  Go(Place::kHalted, v1::PHASE_HALTED, v1::ACTIVITY_WAITING);
}

void ModelTrainer::TakeSeat() {
  if (orders_.seat().generation() <= seat_.generation()) {
    if (orders_.epoch() <= status_.epoch()) return SaveIfTold(/*due=*/false);
    holding_.reset();
    return LeaveSteps();
  }
  Die();  // The old group is closed.
  seat_ = orders_.seat();
  status_.clear_group_error();
  if (orders_.halt() == v1::HALT_NOW || seat_.position().epoch() != status_.epoch()) {
    return LeaveSeat(/*abort=*/false);
  }
  if (holding_ && holding_->generation() > 0 && holding_->generation() + 1 == seat_.generation()) {
    world_.Require(seat_.position().step() >= holding_->position().step(),
                   "a current holder was set back");
  }
  world_.Require(seat_.receives() ? seat_.has_source_rank() : holding_.has_value(),
                 "a member would get no state");
  world_.Require(
      world_.groups[seat_.generation()].rounds[-1].arrived.emplace(seat_.rank(), state_).second,
      "two trainers have one rank");
  std::optional<int>& version = world_.groups[seat_.generation()].exchange_version;
  world_.Require(version.value_or(exchange_version_) == exchange_version_,
                 "a group mixes two exchange versions");
  version = exchange_version_;
  Go(Place::kJoining, v1::PHASE_JOINING, v1::ACTIVITY_FORMING);
}

bool ModelTrainer::Completed(int64_t round) {
  if (sticks_) return false;
  ModelGroup& group = world_.groups[seat_.generation()];
  if (orders_.halt() == v1::HALT_NOW || orders_.seat().generation() > seat_.generation()) {
    LeaveSeat(/*abort=*/true);
  } else if (group.broken && world_.OneIn(3)) {
    status_.set_group_error("connection closed");
    LeaveSeat(/*abort=*/true);
  } else {
    return std::ssize(group.rounds[round].arrived) == seat_.world_size();
  }
  return false;
}

void ModelTrainer::Join() {
  if (!Completed(-1)) return;
  if (seat_.receives()) {
    state_ = world_.groups[seat_.generation()].rounds[-1].arrived.at(seat_.source_rank());
    if (status_.has_digest()) status_.mutable_digest()->Clear();
  }
  compared_at_.reset();
  holding_.emplace().set_generation(seat_.generation());
  *holding_->mutable_position() = seat_.position();
  seated_ = true;
  steps_.clear();
  Go(Place::kBoundary, v1::PHASE_TRAINING, v1::ACTIVITY_LOADING);
}

void ModelTrainer::Boundary() {
  const v1::Position& position = holding_->position();
  world_.Require(state_.bodies == position.step(), "a step was left out or done twice");
  world_.Require(state_.epoch_ends == position.epoch(),
                 "the code after an epoch was left out or run twice");
  if (position.step() == (position.epoch() + 1) * kStepsPerEpoch) {
    Compare();
    return Go(Place::kBarrier, v1::PHASE_AT_BARRIER, v1::ACTIVITY_WAITING);
  }
  if (halt_agreed_) return LeaveSeat(/*abort=*/false);
  ModelGroup::Round& round = world_.groups[seat_.generation()].rounds[position.step()];
  world_.Require(round.arrived.empty() || round.arrived.begin()->second == state_,
                 "two members hold different bits");
  round.arrived[seat_.rank()] = state_;
  round.halt = round.halt || orders_.halt() != v1::HALT_UNSPECIFIED;
  const int64_t interval = orders_.checkpoints().every_steps();
  round.compare = round.compare || !compared_at_ || saved_since_ ||
                  (interval > 0 && (position.step() + 1) % interval == 0);
  Go(Place::kReducing, v1::PHASE_TRAINING, v1::ACTIVITY_REDUCING);
}

void ModelTrainer::Reduce() {
  const int64_t step = holding_->position().step();
  if (!Completed(step)) return;
  halt_agreed_ = world_.groups[seat_.generation()].rounds[step].halt;
  compare_agreed_ = world_.groups[seat_.generation()].rounds[step].compare;
  Go(Place::kBody, v1::PHASE_TRAINING, v1::ACTIVITY_STEP_BODY);
}

void ModelTrainer::Body() {
  if (hangs_) return;
  state_.Absorb(seat_.generation());
  holding_->mutable_position()->set_step(++state_.bodies);
  v1::StepEvent& step = *steps_.emplace_back().mutable_step();
  step.set_generation(seat_.generation());
  step.set_step(state_.bodies);
  pulse_.set_warm(true);
  if (compare_agreed_ || halt_agreed_) Compare();
  const int64_t interval = orders_.checkpoints().every_steps();
  SaveIfTold(interval > 0 && state_.bodies % interval == 0);
  Go(Place::kBoundary, v1::PHASE_TRAINING, v1::ACTIVITY_LOADING);
}

void ModelTrainer::Barrier() {
  if (orders_.barriers_passed() > status_.epoch()) {
    LeaveSteps();
  } else if (orders_.halt() != v1::HALT_UNSPECIFIED) {
    LeaveSeat(/*abort=*/false);
  }
}

void ModelTrainer::LeaveSteps() {
  v1::EvaluationStatus& evaluation = *status_.mutable_evaluation();
  evaluation.mutable_key()->set_epoch(status_.epoch());
  evaluation.mutable_key()->set_step((status_.epoch() + 1) * kStepsPerEpoch);
  evaluation.mutable_key()->set_section(v1::SECTION_AFTER_STEPS);
  evaluation.set_batches(kEvaluationBatches);
  share_.clear();
  Go(Place::kEvaluating, v1::PHASE_BETWEEN_STEPS, v1::ACTIVITY_WAITING);
}

void ModelTrainer::Evaluate() {
  const v1::EvaluationOrders& orders = orders_.evaluation();
  if (!Same(orders.key(), status_.evaluation().key())) return;
  if (orders.has_scores() || orders.alone()) {
    status_.clear_evaluation();
    ++state_.epoch_ends;
    return EnterEpoch(holding_ ? status_.epoch() + 1
                               : std::max(status_.epoch() + 1, orders_.epoch()));
  }
  if (orders.share().empty() || std::ranges::equal(orders.share(), share_)) return;
  world_.Require(holding_.has_value(), "a trainer without the state was asked to evaluate");
  share_.assign(orders.share().begin(), orders.share().end());
  status_.mutable_evaluation()->clear_results();
  for (const int64_t index : share_) {
    v1::BatchResult& result = *status_.mutable_evaluation()->add_results();
    result.set_index(index);
    result.set_weight(1);
    (*result.mutable_values())["loss"] = static_cast<double>(1U << static_cast<unsigned>(index));
  }
  Go(place_, status_.phase(), v1::ACTIVITY_WAITING);
}

void ModelTrainer::End() {
  if (!holding_ || !orders_.finished()) return SaveIfTold(/*due=*/false);
  if (orders_.leads()) world_.leader_ended_script = true;
  place_ = Place::kExited;
}

bool ModelTrainer::HasCompared() const {
  return compared_at_ && Same(*compared_at_, holding_->position());
}

void ModelTrainer::Compare() {
  if (HasCompared()) return;
  compared_at_ = holding_->position();
  saved_since_ = false;
  if (status_.has_digest()) *status_.mutable_digest()->mutable_position() = *compared_at_;
  status_.set_state_hash(absl::StrCat(state_.bits));
  Touch();
}

void ModelTrainer::SaveIfTold(bool due) {
  if (holding_ && orders_.compare() && (!seated_ || place_ == Place::kEnd)) Compare();
  const v1::CheckpointOrders& orders = orders_.checkpoints();
  const bool wanted = due || (orders.save_now() && (!seated_ || place_ == Place::kEnd));
  if (!holding_ || !wanted) return;
  if (orders.lease().empty() || orders.lease() == used_lease_) return;
  used_lease_ = orders.lease();
  saved_since_ = !HasCompared();
  writing_ = {.state = state_};
  writing_->reference.set_lease(used_lease_);
  writing_->reference.set_folder(used_lease_);
  *writing_->reference.mutable_position() = holding_->position();
}

void ModelTrainer::MoveSaver() {
  const v1::CheckpointOrders& orders = orders_.checkpoints();
  const v1::CheckpointStatus& done = status_.checkpoints();
  if (!orders.mark().empty() && orders.mark() != done.marked()) {
    const auto found = world_.disk.find(orders.mark());
    if (found != world_.disk.end()) found->second.marked = true;
    status_.mutable_checkpoints()->set_marked(orders.mark());
    status_.mutable_checkpoints()->set_mark_error(found == world_.disk.end() ? "no such folder"
                                                                             : "");
  } else if (!orders.prune().empty() && !std::ranges::equal(orders.prune(), done.pruned())) {
    for (const std::string& lease : orders.prune()) world_.disk.erase(lease);
    *status_.mutable_checkpoints()->mutable_pruned() = orders.prune();
  } else if (writing_) {
    const bool fails = world_.faulty && world_.OneIn(8);
    writing_->order = ++world_.writes;
    if (!fails) {
      world_.Require(world_.disk.emplace(writing_->reference.lease(), *writing_).second,
                     "a lease was used twice");
    }
    *status_.mutable_checkpoints()->mutable_written() = writing_->reference;
    status_.mutable_checkpoints()->set_write_error(fails ? "the disk is full" : "");
    writing_.reset();
  } else {
    return;
  }
  Touch();
}

}  // namespace lockstep::simulation
