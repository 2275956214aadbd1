#include "worker/step/sparse_gradients.h"

#include <optional>

#include <ATen/core/List.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/real.h>
#include <ATen/ops/zeros.h>

namespace lockstep::engine {
namespace {

c10::List<std::optional<at::Tensor>> OnePerDimension(const at::Tensor& indices) {
  c10::List<std::optional<at::Tensor>> list;
  for (const at::Tensor& row : indices.unbind()) list.push_back(row);
  return list;
}

}  // namespace

at::Tensor MarkAbsentRows(const at::Tensor& sparse) {
  const at::Tensor rows = sparse.coalesce();
  // Adding 0 turns a value of -0 into 0.
  return at::zeros(rows.sizes(), rows.values().options())
      .neg_()
      .index_put_(OnePerDimension(rows.indices()), rows.values().add(0));
}

at::Tensor DropAbsentRows(const at::Tensor& dense, int64_t sparse_dim) {
  const at::Tensor absent = dense.eq(0).logical_and_(at::real(dense).signbit());
  const at::Tensor indices =
      absent.unsqueeze(-1).flatten(sparse_dim).all(-1).logical_not_().nonzero().t().contiguous();
  at::Tensor sparse =
      at::_sparse_coo_tensor_unsafe(indices, dense.index(OnePerDimension(indices)), dense.sizes(),
                                    dense.options().layout(at::kSparse));
  return sparse._coalesced_(true);
}

}  // namespace lockstep::engine
