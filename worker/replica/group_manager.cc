#include "worker/replica/group_manager.h"

#include <utility>

#include <ATen/DeviceAccelerator.h>
#include <ATen/ops/zeros.h>
#include <absl/log/absl_check.h>
#include <absl/time/clock.h>

#include "common/base/status.h"
#include "common/net/protocol.h"
#include "worker/runtime/activity.h"
#include "worker/runtime/failure.h"

namespace lockstep::engine {
namespace {

constexpr absl::Duration kAbortPollInterval = absl::Milliseconds(10);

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
    BeginActivity(v1::ACTIVITY_FORMING);
    group.Start(std::move(operation));
    RETURN_IF_ERROR(group.Wait());
  }
  return absl::OkStatus();
}

}  // namespace

GroupManager::~GroupManager() {
  group_.reset();
  // A thread that is still inside NCCL when the process exits can crash it. One that waits out a
  // timeout inside Gloo is harmless.
  collective::Group::AwaitCleanUp(absl::Seconds(backend_.uses_streams ? 60 : 1));
}

absl::Status GroupManager::Form(const v1::Seat& assignment, CoordinatorClient& coordinator,
                                std::vector<int>& unreachable) {
  BeginActivity(v1::ACTIVITY_FORMING);
  const int64_t generation = assignment.generation();
  // A coordinator of the first release assigns ranks to trainers whatever their exchange version.
  // Under this prefix, those of different versions never find each other.
  const std::shared_ptr<collective::Store> store = collective::WithPrefix(
      absl::StrCat("v", kExchangeVersion, "/"), coordinator.OpenStore(generation));
  collective::Membership self{
      .rank = assignment.rank(), .size = assignment.world_size(), .address = coordinator.address()};
  if (assignment.connect_timeout_ms() > 0) {
    self.connect_timeout = absl::Milliseconds(assignment.connect_timeout_ms());
  }
  if (assignment.check_links()) {
    ASSIGN_OR_RETURN(unreachable, link_check_.Run(*store, self));
    if (!unreachable.empty()) return absl::UnavailableError("a peer cannot be reached");
  }
  // The peers wait meanwhile, and must not give up first.
  if (backend_.uses_streams) RETURN_IF_ERROR(AwaitOldGroup(generation, self.connect_timeout / 2));
  // NCCL allocates beside PyTorch's cache, which may have taken all memory while there was no
  // group.
  if (!std::exchange(left_room_for_nccl_, false) && self.size > 1 && !backend_.device.is_cpu()) {
    at::accelerator::emptyCache();
  }
  auto group = std::make_unique<collective::Group>(backend_, store, self);
  {
    const absl::MutexLock lock(mutex_);
    ABSL_CHECK_GT(generation, group_generation_);
    group_.swap(group);
    group_generation_ = generation;
    if (generation <= ended_generation_) group_->Abort();
  }
  RETURN_IF_ERROR(group_->Wait());
  if (backend_.uses_streams) RETURN_IF_ERROR(ConnectEagerly(*group_, uses_all_to_all_));
  left_room_for_nccl_ = self.size > 1;
  return absl::OkStatus();
}

collective::Group& GroupManager::group() {
  ABSL_CHECK(group_ != nullptr);
  return *group_;
}

void GroupManager::Abort() {
  if (group_ != nullptr) group_->Abort();
}

void GroupManager::EndGenerationsUpTo(int64_t generation) {
  const absl::MutexLock lock(mutex_);
  ended_generation_ = generation;
  if (group_ != nullptr && group_generation_ <= ended_generation_) group_->Abort();
}

bool GroupManager::HasEnded(int64_t generation) const {
  const absl::MutexLock lock(mutex_);
  return generation <= ended_generation_;
}

// Until its abort has returned, NCCL's kernels may write to the gradients, and a second
// communicator on the same GPU could deadlock with it.
absl::Status GroupManager::AwaitOldGroup(int64_t generation, absl::Duration limit) {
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
      ExitAtOnce(1);  // Destructors would wait for NCCL.
    }
    if (HasEnded(generation)) return absl::CancelledError("the generation is over");
  }
  aborting_since_.reset();
  return absl::OkStatus();
}

}  // namespace lockstep::engine
