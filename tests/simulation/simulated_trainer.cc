#include "tests/simulation/simulated_trainer.h"

#include <algorithm>
#include <tuple>
#include <vector>

#include <absl/strings/str_cat.h>

namespace lockstep::simulation {

SimulatedTrainer::SimulatedTrainer(World& world, TrainerId id, int exchange_version)
    : world_(world), id_(std::move(id)), exchange_version_(exchange_version) {
  state_.bits = world.random();
  GoTo(&SimulatedTrainer::Starting, v1::ACTIVITY_WAITING);
}

void SimulatedTrainer::Move() {
  if (world_.OneIn(2)) MoveCheckpointWriter();
  if (next_ != nullptr) (this->*next_)();
}

void SimulatedTrainer::Receive(const v1::TrainerOrders& orders) {
  orders_ = orders;
  outbox_.DropRecorded(orders);
}

v1::AttachTrainerRequest SimulatedTrainer::Compose() {
  v1::AttachTrainerRequest request;
  request.set_trainer(id_.str());
  request.mutable_definition()->set_total_steps(kTotalSteps);
  request.mutable_definition()->set_micro_batches(3);
  request.mutable_definition()->set_global_batch(3);
  request.mutable_definition()->set_exchange_version(exchange_version_);
  *request.mutable_pulse() = heartbeat_;
  outbox_.Rewind();
  outbox_.Fill(orders_, request);
  // A trainer of the first release sends only a hash of its whole state.
  if (exchange_version_ == 0) request.mutable_status()->clear_digest();
  return request;
}

void SimulatedTrainer::CloseGroup() {
  if (protocol_.assignment().generation() > 0) group().broken = true;
}

void SimulatedTrainer::GoTo(Place place, v1::Activity activity) {
  next_ = place;
  if (activity == v1::ACTIVITY_WAITING && heartbeat_.activity() == activity) return;
  heartbeat_.set_activity(activity);
  heartbeat_.set_beats(heartbeat_.beats() + 1);
}

void SimulatedTrainer::Starting() {
  const Action action = protocol_.Start(orders_);
  if (action == Action::kRestore) Restore();
  if (action == Action::kProceed) BeginEpoch(orders_.epoch());
}

void SimulatedTrainer::Restore() {
  for (const v1::CheckpointRef& committed : orders_.restore().committed()) {
    Mark(committed.folder()).IgnoreError();
  }
  std::vector<FakeCheckpoint> found;
  for (const auto& [lease, checkpoint] : world_.disk) {
    if (checkpoint.marked) found.push_back(checkpoint);
  }
  std::ranges::sort(found, {}, [](const FakeCheckpoint& checkpoint) {
    const v1::Position& position = checkpoint.reference.position();
    return std::tuple(position.step(), position.epoch(), position.closed(), checkpoint.order);
  });
  v1::Restored report;
  report.set_run(1);
  restored_ = {v1::Position(), state_};
  for (const FakeCheckpoint& checkpoint : found) {
    restored_ = {(*report.add_checkpoints() = checkpoint.reference).position(), checkpoint.state};
  }
  restored_->first.clear_passes();  // A manifest does not have them.
  const auto& [position, state] = *restored_;
  report.set_epoch(position.epoch());
  protocol_.OnRestored(report, position.closed() ? std::optional(position) : std::nullopt);
  if (position.closed()) state_ = state;
  BeginEpoch(position.closed() ? kEpochs : position.epoch());
}

void SimulatedTrainer::BeginEpoch(int64_t epoch) {
  if (epoch >= kEpochs || stopped_) {
    protocol_.EndLoop();
    return GoTo(&SimulatedTrainer::Finishing, v1::ACTIVITY_WAITING);
  }
  epoch_ = epoch;
  protocol_.BeginEpoch(epoch);
  GoTo(&SimulatedTrainer::BeforeSteps, v1::ACTIVITY_USER_CODE);
}

void SimulatedTrainer::BeforeSteps() {
  if (const auto restored = std::exchange(restored_, std::nullopt)) {
    state_ = restored->second;
    protocol_.OnRestoreLoaded(restored->first);
  }
  protocol_.BeginSteps();
  GoTo(&SimulatedTrainer::BetweenSteps, v1::ACTIVITY_LOADING);
}

void SimulatedTrainer::BetweenSteps() {
  const Action action =
      protocol_.NextStep(orders_, (epoch_ + 1) * kStepsPerEpoch,
                         requested_tags_.empty() ? std::nullopt : std::optional(requested_tags_));
  if (action == Action::kProceed) return EndSteps();
  Perform(action);
}

void SimulatedTrainer::Perform(Action action) {
  switch (action) {
    case Action::kWait:
      return GoTo(next_, v1::ACTIVITY_WAITING);
    case Action::kJoin:
      return BeginJoin();
    case Action::kRunStep:
      return BeginReduction();
    case Action::kBeginDigest:
      protocol_.OnDigestBegun();
      unsent_digest_ = state_.bits;
      if (!world_.hashes_late) SendDigest();
      return GoTo(next_, v1::ACTIVITY_COMPARING);
    case Action::kSendDigest:
      return SendDigest();
    case Action::kSave:
      protocol_.OnSaveBegun(orders_.checkpoints());
      writing_ = {.state = state_};
      writing_->reference.set_lease(orders_.checkpoints().lease());
      writing_->reference.set_folder(orders_.checkpoints().lease());
      writing_->reference.mutable_tags()->Assign(requested_tags_.begin(), requested_tags_.end());
      *writing_->reference.mutable_position() = protocol_.position();
      return GoTo(next_, v1::ACTIVITY_COPYING);
    case Action::kAwaitLease:
      return;  // The lease may come before the next move, or not.
    case Action::kClearSaveRequest:
      world_.Require(std::ranges::includes(world_.saved_tags, requested_tags_),
                     "a call of save was answered before its checkpoint was marked");
      return requested_tags_.clear();
    case Action::kRestore:
    case Action::kProceed:
      return world_.Require(false, "the protocol gave an action out of its turn");
  }
}

void SimulatedTrainer::BeginJoin() {
  const v1::Seat& assignment = protocol_.assignment();
  if (joined_generation_ > 0) world_.groups[joined_generation_].broken = true;
  if (protocol_.holds_state() && joined_generation_ > 0 &&
      joined_generation_ + 1 == assignment.generation()) {
    world_.Require(assignment.position().step() >= protocol_.position().step(),
                   "a current holder was set back");
  }
  world_.Require(assignment.receives() ? assignment.has_source_rank() : protocol_.holds_state(),
                 "a member would get no state");
  collective_ = 0;
  world_.Require(group()
                     .collectives[collective_]
                     .by_rank.try_emplace(assignment.rank(), state_, requested_tags_)
                     .second,
                 "two trainers have one rank");
  world_.Require(group().exchange_version.value_or(exchange_version_) == exchange_version_,
                 "a group mixes two exchange versions");
  group().exchange_version = exchange_version_;
  GoTo(&SimulatedTrainer::Joining, v1::ACTIVITY_FORMING);
}

const FakeGroup::Collective* SimulatedTrainer::AwaitCollective() {
  if (sticks_) return nullptr;
  const bool aborted = protocol_.assignment().generation() <= engine::LastEndedGeneration(orders_);
  if (aborted || (group().broken && world_.OneIn(3))) {
    CloseGroup();
    if (unsent_digest_) SendDigest();
    protocol_.OnGroupFailed(aborted ? "" : "connection closed");
    next_ = &SimulatedTrainer::BetweenSteps;
    return nullptr;
  }
  const FakeGroup::Collective& collective = group().collectives[collective_];
  return std::ssize(collective.by_rank) == protocol_.assignment().world_size() ? &collective
                                                                               : nullptr;
}

void SimulatedTrainer::Joining() {
  const FakeGroup::Collective* transfer = AwaitCollective();
  if (transfer == nullptr) return;
  const v1::Seat& assignment = protocol_.assignment();
  if (assignment.receives()) {
    state_ = transfer->by_rank.at(assignment.source_rank()).state;
    requested_tags_ = transfer->by_rank.at(assignment.source_rank()).requested_tags;
  }
  joined_generation_ = assignment.generation();
  protocol_.OnJoined({});
  GoTo(&SimulatedTrainer::BetweenSteps, v1::ACTIVITY_LOADING);
}

void SimulatedTrainer::BeginReduction() {
  const v1::Position& position = protocol_.position();
  world_.Require(state_.steps == position.step(), "a step was left out or done twice");
  world_.Require(state_.epoch_ends == position.epoch(),
                 "the code after an epoch was left out or run twice");
  FakeGroup::Collective& reduction = group().collectives[++collective_];
  world_.Require(reduction.by_rank.empty() || reduction.by_rank.begin()->second.state == state_,
                 "two members hold different bits");
  reduction.by_rank[protocol_.assignment().rank()].state = state_;
  const engine::StepRequests mine = protocol_.requests();
  reduction.requests = {.halt = reduction.requests.halt || mine.halt,
                        .compare = reduction.requests.compare || mine.compare,
                        .interrupt = reduction.requests.interrupt || mine.interrupt};
  GoTo(&SimulatedTrainer::Reducing, v1::ACTIVITY_REDUCING);
}

void SimulatedTrainer::Reducing() {
  const FakeGroup::Collective* reduction = AwaitCollective();
  if (reduction == nullptr) return;
  if (unsent_digest_) SendDigest();
  if (!protocol_.OnReduced(reduction->requests)) {
    GoTo(&SimulatedTrainer::BetweenSteps, v1::ACTIVITY_LOADING);
  } else if (state_.passes < world_.script.earlier_passes) {
    state_.Absorb(joined_generation_);
    ++state_.passes;
    protocol_.CommitPass();
    GoTo(&SimulatedTrainer::BetweenSteps, v1::ACTIVITY_LOADING);
  } else if (world_.script.Skips(state_.steps + 1)) {
    v1::Event event;
    event.mutable_skipped();
    Commit(std::move(event));
  } else {
    GoTo(&SimulatedTrainer::InBody, v1::ACTIVITY_STEP_BODY);
  }
}

void SimulatedTrainer::InBody() {
  if (hangs_) return;
  const Script& script = world_.script;
  const int64_t step = state_.steps + 1;
  state_.Absorb(joined_generation_);
  if (script.Saves(step)) CallSave(absl::StrCat("step", step));
  v1::Event event;
  event.mutable_step();
  Commit(std::move(event));
  stopped_ = step == script.last_step && step < kTotalSteps;
  if (stopped_) EndSteps();
}

void SimulatedTrainer::CallSave(const std::string& tag) {
  if (orders_.leads() || !world_.script.only_leader_saves) requested_tags_.insert(tag);
}

void SimulatedTrainer::Commit(v1::Event event) {
  ++state_.steps;
  state_.passes = 0;
  protocol_.CommitStep(std::move(event), orders_);
  heartbeat_.set_warm(true);
  GoTo(&SimulatedTrainer::BetweenSteps, v1::ACTIVITY_LOADING);
}

void SimulatedTrainer::SendDigest() {
  protocol_.OnDigest({{"the model", std::exchange(unsent_digest_, std::nullopt).value()}});
}

void SimulatedTrainer::EndSteps() {
  protocol_.EndSteps(/*samples=*/0);
  v1::EvaluationStatus description;
  description.mutable_key()->set_epoch(epoch_);
  description.mutable_key()->set_step(protocol_.holds_state() ? protocol_.position().step()
                                                              : (epoch_ + 1) * kStepsPerEpoch);
  description.mutable_key()->set_section(v1::SECTION_AFTER_STEPS);
  description.set_batches(kEvaluationBatches);
  evaluation_.emplace(outbox_, description);
  GoTo(&SimulatedTrainer::Evaluating, v1::ACTIVITY_USER_CODE);
}

void SimulatedTrainer::Evaluating() {
  using EvaluationAction = engine::EvaluationProtocol::Action;
  const EvaluationAction action = evaluation_->Next(orders_);
  if (action == EvaluationAction::kWait || action == EvaluationAction::kNextPage)
    return GoTo(next_, v1::ACTIVITY_WAITING);
  if (action != EvaluationAction::kComputeShare) {
    evaluation_.reset();
    ++state_.epoch_ends;
    if (world_.script.saves_after_epochs) CallSave(absl::StrCat("epoch", epoch_));
    return BeginEpoch(protocol_.NextEpoch(orders_));
  }
  world_.Require(protocol_.holds_state(), "a trainer without the state was asked to evaluate");
  std::vector<v1::BatchResult> results;
  for (const int64_t index : evaluation_->share()) {
    v1::BatchResult& result = results.emplace_back();
    result.set_index(index);
    result.set_weight(1);
    (*result.mutable_values())["loss"] = static_cast<double>(1U << static_cast<unsigned>(index));
  }
  evaluation_->OnComputed(results);
  GoTo(next_, v1::ACTIVITY_EVALUATING);
}

void SimulatedTrainer::Finishing() {
  const Action action = protocol_.Finish(orders_);
  if (action != Action::kProceed) return Perform(action);
  if (orders_.leads()) world_.leader_ended_script = true;
  next_ = nullptr;
}

void SimulatedTrainer::MoveCheckpointWriter() {
  folder_protocol_.MarkAndPrune(orders_.checkpoints(), *this);
  if (!writing_ || world_.OneIn(4)) return;
  const bool fails = world_.faulty && world_.OneIn(8);
  writing_->order = ++world_.writes;
  if (!fails) {
    world_.Require(world_.disk.emplace(writing_->reference.lease(), *writing_).second,
                   "a lease was used twice");
  }
  folder_protocol_.OnWritten(
      writing_->reference, fails ? absl::ResourceExhaustedError("disk is full") : absl::OkStatus());
  writing_.reset();
}

absl::Status SimulatedTrainer::Mark(const std::string& name) {
  const auto found = world_.disk.find(name);
  if (found == world_.disk.end()) return absl::NotFoundError("no such folder");
  found->second.marked = true;
  const auto& tags = found->second.reference.tags();
  world_.saved_tags.insert(tags.begin(), tags.end());
  return absl::OkStatus();
}

bool SimulatedTrainer::Prune(const LeaseId& lease) {
  world_.disk.erase(lease.str());
  return true;
}

}  // namespace lockstep::simulation
