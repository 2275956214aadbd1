#include "worker/step/stream_feed.h"

#include <utility>

#include <absl/strings/str_cat.h>

#include "worker/runtime/activity.h"
#include "worker/runtime/failure.h"
#include "worker/state/state.h"

namespace lockstep::engine {

StreamFeed::StreamFeed(StreamSource& stream, BatchSizes sizes)
    : stream_(stream),
      sizes_(sizes),
      committed_(sizes.micro_batches),
      reduced_(sizes.micro_batches) {}

JobPlan StreamFeed::Plan(int64_t epochs, std::optional<int64_t> max_steps) {
  total_steps_ = max_steps.value_or(INT64_MAX);
  last_epoch_ = epochs - 1;
  const auto lanes_of = [count = sizes_.micro_batches](const checkpoint::Checkpoint& saved) {
    Lanes lanes(count);
    lanes.load_state_dict(ViewTensors(saved.parts)[kLanesPart]);
    return lanes;
  };
  JobPlan plan{.total_steps = total_steps_, .last_epoch = last_epoch_};
  plan.ends_epoch = [lanes_of](const checkpoint::Checkpoint& saved) {
    return lanes_of(saved).In(saved.manifest.epoch).HaveEnded();
  };
  plan.is_longer_than = [lanes_of, steps = total_steps_,
                         epoch = last_epoch_](const checkpoint::Checkpoint& saved) {
    const Lanes lanes = lanes_of(saved);
    return steps > lanes.total_steps || epoch > lanes.last_epoch;
  };
  return plan;
}

void StreamFeed::BeginEpoch(int64_t epoch) {
  epoch_ = epoch;
  reader_.reset();
  empty_.clear();
}

std::optional<int64_t> StreamFeed::LastStepOfEpoch() const {
  const bool has_ended = committed_.epoch == epoch_ && committed_.HaveEnded();
  return has_ended ? std::optional(committed_.step) : std::nullopt;
}

LoadedBatch StreamFeed::LoadForWarmUp() {
  reader_.reset();
  for (int64_t lane = 0; lane < sizes_.micro_batches; ++lane) {
    LoadedBatch input = stream_.Open(epoch_, {{lane, LaneCursor()}})->Read(lane);
    if (input.samples > 0) return input;
  }
  FailAsEmpty();
}

void StreamFeed::FailAsEmpty() const {
  FailJob(absl::StrCat("the stream has no batch left for epoch ", epoch_,
                       "; check its files and filters, and that drop_last leaves something"));
}

void StreamFeed::JoinGeneration(int rank, int trainers) {
  rank_ = rank;
  owners_ = Assignment::Even(sizes_.micro_batches, trainers);
  empty_.clear();
  NoteShare(owners_.ShareOf(rank).size(), 0);
}

StepPlan StreamFeed::Seek(int64_t /*step*/) {
  const Lanes lanes = committed_.In(epoch_);
  std::vector<int64_t> shares(owners_.trainers());
  std::map<int64_t, LaneCursor> own;
  lane_of_.clear();
  for (int rank = 0; rank < owners_.trainers(); ++rank) {
    const Share owned = owners_.ShareOf(rank);
    for (int64_t lane = owned.begin; lane < owned.end; ++lane) {
      if (lanes.cursors[lane].ended || empty_.contains(lane)) continue;
      lane_of_.push_back(lane);
      ++shares[rank];
      if (rank == rank_) own[lane] = lanes.cursors[lane];
    }
  }
  if (lane_of_.empty()) FailAsEmpty();
  if (reader_ == nullptr || own != read_up_to_) {
    reader_.reset();
    reader_ = stream_.Open(epoch_, own);
    read_up_to_ = std::move(own);
  }
  StepPlan plan{.cut = {.micro_batches = std::ssize(lane_of_)},
                .assignment = Assignment::Of(shares),
                .samples = sizes_.global_batch};
  next_ = plan.assignment.ShareOf(rank_).begin;
  return plan;
}

LoadedBatch StreamFeed::Next() {
  const int64_t lane = lane_of_[next_++];
  LoadedBatch input = reader_->Read(lane);
  read_up_to_[lane] = input.next;
  if (input.next.ended) read_up_to_.erase(lane);
  return input;
}

void StreamFeed::Prefetch() {
  if (reader_ != nullptr) reader_->Prefetch();
}

// A step has no empty micro-batch, since its first one has to give the model's buffers.
bool StreamFeed::OnReduced(int64_t step, const StepTotals& totals) {
  const size_t known_as_empty = empty_.size();
  reduced_ = committed_.In(epoch_);
  reduced_.step = step;
  reduced_.total_steps = total_steps_;
  reduced_.last_epoch = last_epoch_;
  for (size_t index = 0; index < lane_of_.size(); ++index) {
    const Receipt& receipt = totals.receipts[index];
    reduced_.cursors[lane_of_[index]] = receipt.next;
    reduced_.samples += receipt.samples;
    if (receipt.samples == 0) empty_.insert(lane_of_[index]);
  }
  for (const int64_t lane : empty_) reduced_.cursors[lane].ended = true;
  // Shards that were shortened since a checkpoint may leave nothing. A skipped step ends the epoch.
  const bool nothing_is_left = reduced_.samples > 0 && SamplesOf(step) == 0;
  return empty_.size() == known_as_empty || nothing_is_left;
}

}  // namespace lockstep::engine
