#include "worker/step/global_loss.h"

#include <algorithm>
#include <span>
#include <utility>

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/tensor.h>
#include <ATen/ops/zeros.h>
#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>

#include "common/base/status.h"
#include "worker/runtime/failure.h"
#include "worker/runtime/torch_settings.h"
#include "worker/step/gradients.h"

namespace lockstep::engine {
namespace {

// A GPU's kernels need not repeat themselves, and bfloat16 has only eight bits.
constexpr double kRoundingOfFeatures = 0.02;

// Returns a matrix of bytes with all of a sample's features in one row.
at::Tensor PackRows(const Features& features) {
  std::vector<at::Tensor> columns;
  for (const at::Tensor& feature : features) {
    // A clone has the plain strides that a view as bytes needs, even in a dimension of size 1.
    columns.push_back(feature.detach()
                          .reshape({feature.size(0), -1})
                          .clone(at::MemoryFormat::Contiguous)
                          .view(at::kByte));
  }
  return at::cat(columns, 1);
}

// Undoes PackRows() for any number of rows.
Features UnpackRows(const at::Tensor& rows, const Features& like) {
  Features features;
  for (int64_t column = 0; const at::Tensor& feature : like) {
    const int64_t bytes = static_cast<int64_t>(feature.nbytes()) / feature.size(0);
    std::vector<int64_t> shape = feature.sizes().vec();
    shape[0] = rows.size(0);
    features.push_back(rows.narrow(1, column, bytes)
                           .clone(at::MemoryFormat::Contiguous)
                           .view(feature.scalar_type())
                           .view(shape)
                           .detach()
                           .requires_grad_(feature.requires_grad()));
    column += bytes;
  }
  return features;
}

// The sizes of all of a step's packed micro-batches.
struct PackedSizes {
  std::vector<int64_t> rows;
  int64_t row_bytes = 0;
};

// Returns nothing if any micro-batch is missing.
absl::StatusOr<std::optional<PackedSizes>> ShareSizes(std::span<const at::Tensor> packed,
                                                      const Assignment& assignment,
                                                      collective::Group& group) {
  std::vector<double> own(2 * assignment.micro_batches());
  for (int64_t index = assignment.ShareOf(group.rank()).begin; const at::Tensor& rows : packed) {
    own[2 * index] = static_cast<double>(rows.size(0));
    own[(2 * index++) + 1] = static_cast<double>(rows.size(1));
  }
  at::Tensor all = at::tensor(own, at::kDouble);
  if (group.size() > 1) {
    all = all.to(group.device());
    group.Start(collective::Operation::AllReduce(all));
    RETURN_IF_ERROR(group.Wait());
  }
  all = all.to(c10::kCPU, at::kLong).view({-1, 2});
  const auto size = all.accessor<int64_t, 2>();
  PackedSizes sizes{.row_bytes = size[0][1]};
  for (int64_t index = 0; index < all.size(0); ++index) {
    if (size[index][0] == 0) return std::nullopt;
    if (size[index][1] != sizes.row_bytes) {
      FailJob(absl::StrCat("a sample's features take ", sizes.row_bytes,
                           " bytes in one micro-batch and ", size[index][1],
                           " in another; pool or pad them to one shape"));
    }
    sizes.rows.push_back(size[index][0]);
  }
  return sizes;
}

bool HaveSameRows(const Features& one, const Features& other) {
  return std::ranges::equal(one, other, [](const at::Tensor& left, const at::Tensor& right) {
    return left.scalar_type() == right.scalar_type() &&
           left.sizes().slice(1) == right.sizes().slice(1);
  });
}

// Where each micro-batch's rows are after the all-gather, in which every rank sends `per_rank`.
struct GatheredRows {
  int64_t per_rank = 0;
  std::vector<int64_t> first;
};

GatheredRows Locate(const PackedSizes& sizes, const Assignment& assignment) {
  GatheredRows located;
  for (int rank = 0; rank < assignment.trainers(); ++rank) {
    int64_t rows = 0;
    for (Share left = assignment.ShareOf(rank); !left.empty(); ++left.begin) {
      located.first.push_back(rows);
      rows += sizes.rows[left.begin];
    }
    located.per_rank = std::max(located.per_rank, rows);
  }
  for (int rank = 0; rank < assignment.trainers(); ++rank) {
    for (Share left = assignment.ShareOf(rank); !left.empty(); ++left.begin) {
      located.first[left.begin] += rank * located.per_rank;
    }
  }
  return located;
}

}  // namespace

Features Encode(const FeatureFunction& function, const LoadedBatch& input,
                const Numerics& numerics) {
  const absl::Cleanup leave_autocast = EnterAutocast(numerics.device, numerics.bf16);
  Features features = function(input.batch);
  for (const at::Tensor& feature : features) {
    if (feature.dim() == 0 || feature.size(0) != input.samples || feature.numel() == 0) {
      FailJob(
          c10::str("a feature of ", input.samples, " samples has the shape ", feature.sizes(),
                   "; give each feature one row for each sample. Return a sample's two views as "
                   "two features, and let the loss read a temperature from the model"));
    }
    if (feature.device() != numerics.device) {
      FailJob(c10::str("a feature is on ", feature.device(), "; move it to ", numerics.device));
    }
  }
  return features;
}

absl::StatusOr<std::optional<StepFeatures>> GatherFeatures(const std::vector<Features>& share,
                                                           const StepPlan& plan,
                                                           collective::Group& group) {
  const auto bytes = at::TensorOptions(group.device()).dtype(at::kByte);
  std::vector<at::Tensor> packed;
  packed.reserve(share.size());
  for (const Features& features : share) {
    packed.push_back(features.empty() ? at::empty({0, 0}, bytes) : PackRows(features));
  }
  ASSIGN_OR_RETURN(const auto sizes, ShareSizes(packed, plan.assignment, group));
  if (!sizes) return std::nullopt;
  if (!std::ranges::all_of(share, [&](const auto& each) { return HaveSameRows(each, share[0]); })) {
    FailJob("the features differ in shape or type between micro-batches; pool or pad them");
  }

  const GatheredRows located = Locate(*sizes, plan.assignment);
  int64_t padding = located.per_rank;
  for (const at::Tensor& rows : packed) padding -= rows.size(0);
  packed.push_back(at::zeros({padding, sizes->row_bytes}, bytes));
  at::Tensor gathered = at::cat(packed);
  if (group.size() > 1) {
    const at::Tensor own = std::exchange(
        gathered, at::empty({group.size() * located.per_rank, sizes->row_bytes}, bytes));
    group.Start({.kind = collective::Operation::Kind::kAllGather,
                 .output = gathered.view(-1),
                 .input = own.view(-1)});
    RETURN_IF_ERROR(group.Wait());
  }
  if (share.empty()) return std::nullopt;

  // A step's samples were dealt to its micro-batches in turn, and are now put back in order.
  std::vector<int64_t> dealing(plan.cut.micro_batches);
  for (int64_t index = 0; index < std::ssize(dealing); ++index) {
    dealing[plan.cut.FirstPlaceOf(index)] = index;
  }
  std::vector<int64_t> order;
  std::vector<std::vector<int64_t>> rows_of(dealing.size());
  for (int64_t row = 0, most = std::ranges::max(sizes->rows); row < most; ++row) {
    for (const int64_t index : dealing) {
      if (row >= sizes->rows[index]) continue;
      rows_of[index].push_back(std::ssize(order));
      order.push_back(located.first[index] + row);
    }
  }
  const auto on_device = [&](const std::vector<int64_t>& rows) {
    return at::tensor(rows, at::kLong).to(group.device());
  };
  StepFeatures step{.features = UnpackRows(gathered.index_select(0, on_device(order)), share[0])};
  for (Share left = plan.assignment.ShareOf(group.rank()); !left.empty(); ++left.begin) {
    step.own_rows.push_back(on_device(rows_of[left.begin]));
  }
  return step;
}

StepFeatures RepeatFeatures(const Features& features, int64_t samples) {
  const at::Tensor packed = PackRows(features);
  const at::Tensor rows =
      at::arange(std::max(samples, packed.size(0)), packed.options().dtype(at::kLong));
  return {.features = UnpackRows(packed.index_select(0, rows.remainder(packed.size(0))), features),
          .own_rows = {rows.narrow(0, 0, packed.size(0))}};
}

GlobalLoss::GlobalLoss(const AnyLossFunction& loss, StepFeatures step, const Numerics& numerics)
    : step_(std::move(step)) {
  // The loss gets clones, since it may not write to a leaf of the graph.
  Features clones;
  for (const at::Tensor& feature : step_.features) clones.push_back(feature.clone());
  const int64_t samples = clones[0].size(0);
  result_ = Forward(loss, {.batch = std::move(clones), .samples = samples}, numerics);
  if (result_.objective.requires_grad()) Widened(result_.objective).sum().backward();
}

LossResult GlobalLoss::Through(const Features& features, size_t own) const {
  LossResult result = result_;
  result.objective = at::zeros({}, Widened(result_.value).options());
  for (size_t index = 0; index < features.size(); ++index) {
    const at::Tensor& gradient = step_.features.at(index).grad();
    if (!gradient.defined()) continue;
    const at::Tensor rows = gradient.index_select(0, step_.own_rows[own]);
    result.objective = result.objective + (Widened(features[index]) * Widened(rows)).sum();
  }
  return result;
}

void GlobalLoss::RequireAsGathered(const Features& features, size_t own) const {
  for (size_t index = 0; index < features.size(); ++index) {
    const at::Tensor gathered =
        Widened(step_.features.at(index).detach().index_select(0, step_.own_rows[own]));
    const at::Tensor difference = Widened(features[index].detach()) - gathered;
    if (difference.norm().gt(gathered.norm() * kRoundingOfFeatures).item<bool>()) {
      FailJob(
          "`features` gave another result when it ran again for the backward pass; let it draw "
          "from the global generators only, and depend on no variable that it changes");
    }
  }
}

}  // namespace lockstep::engine
