#include "worker/replica/replica.h"

#include <algorithm>
#include <cstdlib>
#include <set>
#include <utility>

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/zeros.h>
#include <absl/debugging/leak_check.h>
#include <absl/time/clock.h>

#include "common/base/hash.h"
#include "common/base/messages.h"
#include "common/base/status.h"
#include "common/net/protocol.h"
#include "worker/replica/transfer.h"

namespace lockstep::engine {
namespace {

constexpr absl::Duration kAbortPollInterval = absl::Milliseconds(10);
// A difference that never reaches the parameters is found within so many steps.
constexpr int64_t kStepsBetweenComparisons = 1000;

// Makes NCCL set up, while the group forms, every connection that a step will use.
absl::Status ConnectEagerly(collective::Group& group, bool all_to_all) {
  using collective::Operation;
  const auto zeros = [&](int64_t size) { return at::zeros({size}, group.device()); };
  std::vector operations{Operation::AllReduce(zeros(1))};
  if (all_to_all) {
    const std::vector<int64_t> ones(group.size(), 1);
    operations.push_back({.kind = Operation::Kind::kAllToAll,
                          .output = zeros(group.size()),
                          .input = zeros(group.size()),
                          .output_sizes = ones,
                          .input_sizes = ones});
    operations.push_back(
        {.kind = Operation::Kind::kAllGather, .output = zeros(group.size()), .input = zeros(1)});
  }
  for (Operation& operation : operations) {
    Beat(v1::ACTIVITY_FORMING);
    group.Start(std::move(operation));
    RETURN_IF_ERROR(group.Wait());
  }
  return absl::OkStatus();
}

}  // namespace

Member::Member(std::unique_ptr<CoordinatorClient> control, State& state,
               collective::BackendKind backend, bool reproducible, const JobFingerprint& definition)
    : control_(std::move(control)),
      state_(state),
      backend_(std::move(backend)),
      reproducible_(reproducible),
      checkpoint_writer_(*control_, definition, [this] {
        Beat(v1::ACTIVITY_COPYING);
        saved_since_ = !has_compared();
        return state_.TakeSnapshot();
      }) {
  control_->Update([](v1::TrainerStatus& status) { status.mutable_digest(); });
  control_->Listen([this](const v1::TrainerOrders& orders) { OnOrders(orders); });
  Report(v1::PHASE_STARTING);
}

Member::~Member() {
  control_->Listen(nullptr);
  group_.reset();
  // A thread that is still inside NCCL when the process exits can crash it. One that waits out a
  // timeout inside Gloo is harmless.
  collective::Group::AwaitCleanUp(absl::Seconds(backend_.uses_streams ? 60 : 1));
  // The job waits for whatever the program does after its loop, so the heartbeat must go on.
  if (finished_) absl::IgnoreLeak(control_.release());
}

void Member::OnOrders(const v1::TrainerOrders& orders) {
  checkpoint_writer_.Follow(orders);
  const absl::MutexLock lock(mutex_);
  ended_generation_ = orders.seat().generation() - (orders.halt() == v1::HALT_NOW ? 0 : 1);
  if (group_ != nullptr && group_generation_ <= ended_generation_) group_->Abort();
}

void Member::Report(v1::Phase phase, bool awaits_save) {
  control_->Update([&](v1::TrainerStatus& status) {
    status.set_phase(phase);
    status.set_awaits_save(awaits_save);
    if (epoch_) status.set_epoch(*epoch_);
    status.clear_holding();
    if (holds_state_) {
      status.mutable_holding()->set_generation(state_generation_);
      *status.mutable_holding()->mutable_position() = position_;
    }
    if (phase == v1::PHASE_HALTED) status.set_halted_after(generation_);
    status.set_group_error(group_error_);
    status.set_epoch_samples(epoch_samples_);
    status.set_abandoned_step(abandoned_step_);
    status.mutable_unreachable()->Assign(unreachable_.begin(), unreachable_.end());
  });
}

void Member::Hold(const v1::Position& position) {
  holds_state_ = true;
  position_ = position;
}

void Member::Discard() {
  holds_state_ = false;
  seated_ = false;
  Report(v1::PHASE_BETWEEN_STEPS);
}

void Member::EnterEpoch(int64_t epoch) {
  epoch_ = epoch;
  position_.set_epoch(epoch);
  Report(v1::PHASE_BETWEEN_STEPS);
}

void Member::EnterSteps() {
  if (seated_) Report(v1::PHASE_TRAINING);
}

Requests Member::NextRequests() const {
  const CoordinatorClient::Orders orders = control_->orders();
  const int64_t step = position_.step() + 1;
  const int64_t save_interval = orders->checkpoints().every_steps();
  return {.halt = orders->halt() != v1::HALT_UNSPECIFIED,
          .compare = !compared_at_ || saved_since_ || step % kStepsBetweenComparisons == 0 ||
                     (save_interval > 0 && step % save_interval == 0)};
}

bool Member::has_compared() const {
  return (seated_ && group_->size() == 1) || (compared_at_ && Same(*compared_at_, position_));
}

void Member::Compare() {
  StartComparing();
  FinishComparing();
}

void Member::StartComparing() {
  if (has_compared()) return;
  Beat(v1::ACTIVITY_COMPARING);
  unsent_digest_ = state_.Digest(backend_.device);
  compared_at_ = position_;
  saved_since_ = false;
  if (backend_.device.is_cpu()) FinishComparing();
}

void Member::FinishComparing() {
  const std::optional<StateDigest> unsent = std::exchange(unsent_digest_, std::nullopt);
  if (!unsent || !compared_at_) return;
  const std::map<std::string, uint64_t> pieces = unsent->Read();
  control_->Update([&](v1::TrainerStatus& status) {
    v1::StateDigest& digest = *status.mutable_digest();
    *digest.mutable_position() = *compared_at_;
    digest.clear_pieces();
    Hasher whole;
    for (const auto& [name, hash] : pieces) {
      (*digest.mutable_pieces())[ValidUtf8(name)] = hash;
      whole.Add(absl::StrCat(name, hash));
    }
    status.set_state_hash(whole.Hex());
  });
}

void Member::ReportDrift(std::string_view subject) {
  control_->Update([&](v1::TrainerStatus& status) {
    status.mutable_drift()->set_step(position_.step());
    status.mutable_drift()->set_subject(ValidUtf8(subject));
  });
  Discard();
}

CoordinatorClient::Orders Member::AwaitSaving(
    absl::FunctionRef<bool(const v1::TrainerOrders&)> wanted) {
  while (true) {
    const bool can_compare = holds_state_ && !has_compared();
    CoordinatorClient::Orders orders = control_->Await([&](const v1::TrainerOrders& candidate) {
      return wanted(candidate) || (can_compare && candidate.compare()) ||
             (holds_state_ && candidate.checkpoints().save_now() &&
              checkpoint_writer_.CanSave(candidate));
    });
    if (wanted(*orders)) return orders;
    if (can_compare && orders->compare()) {
      Compare();
    } else {
      checkpoint_writer_.Save(orders->checkpoints(), position_);
    }
  }
}

bool Member::TakeSeat() {
  FinishComparing();
  const int64_t epoch = epoch_.value_or(0);
  while (true) {
    Report(v1::PHASE_HALTED);
    const CoordinatorClient::Orders orders = AwaitSaving([&](const v1::TrainerOrders& candidate) {
      return candidate.seat().generation() > generation_ || candidate.epoch() > epoch;
    });
    if (orders->seat().generation() <= generation_) {
      Discard();
      return false;
    }
    generation_ = orders->seat().generation();
    group_error_.clear();
    abandoned_step_ = 0;
    unreachable_.clear();
    if (orders->halt() == v1::HALT_NOW || orders->seat().position().epoch() != epoch) continue;
    const absl::Status joined = Join(orders->seat());
    if (joined.ok()) return true;
    LeaveSeat(joined);
  }
}

// Until its abort has returned, NCCL's kernels may write to the gradients, and a second
// communicator on the same GPU could deadlock with it.
absl::Status Member::AwaitOldGroup(absl::Duration limit) {
  {
    const absl::MutexLock lock(mutex_);
    group_.reset();
  }
  if (!aborting_since_) aborting_since_ = absl::Now();
  while (!collective::Group::AwaitCleanUp(kAbortPollInterval)) {
    if (absl::Now() > *aborting_since_ + limit) {
      ReportFailure(
          {.message = absl::StrCat("NCCL did not abort within ", absl::FormatDuration(limit),
                                   "; if it needs longer, raise workers.connect_timeout")});
      std::_Exit(1);  // Destructors would wait for NCCL.
    }
    const absl::MutexLock lock(mutex_);
    if (generation_ <= ended_generation_) return absl::CancelledError("the generation is over");
  }
  aborting_since_.reset();
  return absl::OkStatus();
}

absl::Status Member::FormGroup(const v1::Seat& seat) {
  Beat(v1::ACTIVITY_FORMING);
  // A coordinator of the first release seats trainers whatever their version. Under this prefix
  // they never find each other.
  const std::shared_ptr<collective::Store> store = collective::WithPrefix(
      absl::StrCat("v", kExchangeVersion, "/"), control_->OpenStore(generation_));
  collective::Membership self{
      .rank = seat.rank(), .size = seat.world_size(), .address = control_->address()};
  if (seat.connect_timeout_ms() > 0) {
    self.connect_timeout = absl::Milliseconds(seat.connect_timeout_ms());
  }
  if (seat.check_links()) {
    ASSIGN_OR_RETURN(unreachable_, link_check_.Run(*store, self));
    if (!unreachable_.empty()) return absl::UnavailableError("a peer cannot be reached");
  }
  // The peers wait meanwhile, and must not give up first.
  if (backend_.uses_streams) RETURN_IF_ERROR(AwaitOldGroup(self.connect_timeout / 2));
  // NCCL allocates beside PyTorch's cache, which may have taken all memory while there was no
  // group.
  if (!std::exchange(left_room_for_nccl_, false) && self.size > 1 && !backend_.device.is_cpu()) {
    at::accelerator::emptyCache();
  }
  auto group = std::make_unique<collective::Group>(backend_, store, self);
  {
    const absl::MutexLock lock(mutex_);
    group_.swap(group);
    group_generation_ = generation_;
    if (generation_ <= ended_generation_) group_->Abort();
  }
  RETURN_IF_ERROR(group_->Wait());
  if (backend_.uses_streams) RETURN_IF_ERROR(ConnectEagerly(*group_, /*all_to_all=*/reproducible_));
  left_room_for_nccl_ = self.size > 1;
  return absl::OkStatus();
}

absl::Status Member::Join(const v1::Seat& seat) {
  Report(v1::PHASE_JOINING);
  RETURN_IF_ERROR(FormGroup(seat));
  const absl::Time connected = absl::Now();
  int64_t transferred = 0;
  if (seat.has_source_rank()) {
    TransferRole role =
        seat.source_rank() == seat.rank() ? TransferRole::kSend : TransferRole::kStandBy;
    if (seat.receives()) {
      role = holds_state_ ? TransferRole::kReceiveStaged : TransferRole::kReceiveInPlace;
    }
    ASSIGN_OR_RETURN(transferred, TransferState(state_, role, *group_, seat.source_rank()));
  }
  control_->Update([&](v1::TrainerStatus& status) {
    if (seat.receives()) status.mutable_digest()->Clear();
    status.set_transfer_bytes(transferred);
    status.set_warning(ValidUtf8(group_->connection().warning));
    status.set_transfer_seconds(transferred > 0 ? absl::ToDoubleSeconds(absl::Now() - connected)
                                                : 0);
  });
  Hold(seat.position());
  compared_at_.reset();
  state_generation_ = generation_;
  seated_ = true;
  Report(v1::PHASE_TRAINING);
  return absl::OkStatus();
}

void Member::LeaveSeat(const absl::Status& cause) {
  const bool was_stepping = std::exchange(seated_, false);
  // After a planned halt the group stays open, as a peer may still be finishing the last step.
  if (cause.ok()) return;
  if (was_stepping) abandoned_step_ = position_.step() + 1;
  if (group_ != nullptr) group_->Abort();
  const absl::MutexLock lock(mutex_);
  if (generation_ > ended_generation_) group_error_ = ValidUtf8(cause.message());
}

void Member::Commit(v1::Event event) {
  position_.set_step(position_.step() + 1);
  const auto locate = [&](auto& step) {
    step.set_generation(generation_);
    step.set_step(position_.step());
    step.set_epoch(position_.epoch());
  };
  if (event.has_step()) {
    locate(*event.mutable_step());
    event.mutable_step()->set_world_size(group_->size());
  } else {
    locate(*event.mutable_skipped());
  }
  control_->ReportStep(std::move(event));
}

void Member::SaveIfDue() { checkpoint_writer_.AfterStep(position_); }

// Going on at once would risk the state that was asked for, as the next step overwrites it.
void Member::AwaitRequestedSave() {
  const std::set<std::string> tags = state_.request().tags();
  const auto saved = [&](const v1::TrainerOrders& orders) {
    return orders.has_saved() && Same(orders.saved().position(), position_) &&
           std::ranges::includes(orders.saved().tags(), tags);
  };
  Report(v1::PHASE_TRAINING, /*awaits_save=*/true);
  while (true) {
    const CoordinatorClient::Orders orders =
        control_->Await([&](const v1::TrainerOrders& candidate) {
          return saved(candidate) || candidate.halt() == v1::HALT_NOW ||
                 checkpoint_writer_.CanSave(candidate);
        });
    if (saved(*orders)) break;
    if (orders->halt() == v1::HALT_NOW) {
      LeaveSeat();
      return;
    }
    checkpoint_writer_.Save(orders->checkpoints(), position_);
  }
  state_.request().Clear();
  Report(v1::PHASE_TRAINING);
}

bool Member::PassBarrier() {
  Compare();
  Report(v1::PHASE_AT_BARRIER);
  const auto passed = [&](const v1::TrainerOrders& orders) {
    return orders.barriers_passed() > position_.epoch();
  };
  const CoordinatorClient::Orders orders = control_->Await([&](const v1::TrainerOrders& candidate) {
    return passed(candidate) || candidate.halt() != v1::HALT_UNSPECIFIED;
  });
  if (!passed(*orders)) LeaveSeat();
  return seated_;
}

void Member::LeaveSteps(int64_t samples) {
  epoch_samples_ = samples;
  Report(v1::PHASE_BETWEEN_STEPS);
}

void Member::Finish(bool close) {
  if (close) position_.set_closed(true);
  // One that holds nothing waits here until it is dismissed.
  Report(holds_state_ ? v1::PHASE_AT_END : v1::PHASE_BETWEEN_STEPS);
  AwaitSaving([&](const v1::TrainerOrders& orders) { return holds_state_ && orders.finished(); });
  finished_ = true;
}

}  // namespace lockstep::engine
