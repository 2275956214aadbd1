#include "worker/state/lanes.h"

#include <algorithm>

#include <ATen/ops/tensor.h>

namespace lockstep::engine {
namespace {

// The part is stored as two int64 tensors: "progress" is (format, step, epoch, samples,
// total_steps, last_epoch), and "cursors" has a row of (shard, sample, ended) for each lane.
constexpr int64_t kLanesFormat = 1;

}  // namespace

bool Lanes::HaveEnded() const { return std::ranges::all_of(cursors, &LaneCursor::ended); }

Lanes Lanes::In(int64_t later_epoch) const {
  if (later_epoch == epoch) return *this;
  Lanes fresh(std::ssize(cursors));
  fresh.step = step;
  fresh.epoch = later_epoch;
  return fresh;
}

StateDict Lanes::state_dict() const {
  std::vector<int64_t> rows;
  for (const LaneCursor& cursor : cursors) {
    rows.insert(rows.end(), {cursor.shard, cursor.sample, cursor.ended ? 1 : 0});
  }
  return {{"progress",
           at::tensor({kLanesFormat, step, epoch, samples, total_steps, last_epoch}, at::kLong)},
          {"cursors", at::tensor(rows, at::kLong).view({-1, 3})}};
}

void Lanes::load_state_dict(const StateDict& state) {
  *this = Lanes(std::ssize(cursors));
  if (state.empty()) return;
  const at::Tensor progress = state.at("progress").cpu();
  const at::Tensor rows = state.at("cursors").cpu();
  TORCH_CHECK(progress.numel() == 6 && progress[0].item<int64_t>() == kLanesFormat,
              "the stream's cursors are in a newer format; upgrade Lockstep");
  TORCH_CHECK(rows.sizes() == at::IntArrayRef({std::ssize(cursors), 3}), "the stream has ",
              cursors.size(), " lanes, but the cursors have the shape ", rows.sizes());
  const auto numbers = progress.accessor<int64_t, 1>();
  step = numbers[1];
  epoch = numbers[2];
  samples = numbers[3];
  total_steps = numbers[4];
  last_epoch = numbers[5];
  const auto row = rows.accessor<int64_t, 2>();
  for (int64_t lane = 0; LaneCursor& cursor : cursors) {
    cursor = {.shard = row[lane][0], .sample = row[lane][1], .ended = row[lane][2] != 0};
    ++lane;
  }
}

}  // namespace lockstep::engine
