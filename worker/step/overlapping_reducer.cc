// The default reduction. Like DDP's, it overlaps communication with the last backward pass.

#include <utility>
#include <vector>

#include "common/base/status.h"
#include "worker/step/reducer.h"

namespace lockstep::engine {
namespace {

using collective::Operation;

class OverlappingReducer final : public Reducer {
 public:
  explicit OverlappingReducer(const Context& context) : context_(context) {}

  void Backward(int64_t micro_batch, const at::Tensor& loss, const Scale& scale) override {
    if (context_.gradients.storage().flat && context_.group.size() > 1 &&
        micro_batch + 1 == context_.assignment.ShareOf(context_.group.rank()).end) {
      context_.gradients.Backward(loss, scale, [this](size_t bucket) { Send(bucket); });
    } else {
      context_.gradients.Backward(loss, scale);
    }
  }

  void EndMicroBatch(int64_t /*micro_batch*/) override {}

  absl::Status Finish() override {
    const size_t first = context_.gradients.SealRemaining();
    context_.tail_packer.Write(context_.gradients, context_.report);
    for (size_t bucket = first; bucket < context_.gradients.bucket_count(); ++bucket) Send(bucket);
    RETURN_IF_ERROR(context_.group.Fence());
    for (const auto& [values, on_wire] : narrowed_) values.copy_(on_wire);
    return absl::OkStatus();
  }

 private:
  void Send(size_t bucket) {
    collective::Group& group = context_.group;
    const collective::Pieces& pieces = context_.gradients.pieces(bucket);
    if (group.size() == 1) return;
    if (!context_.gradients.storage().flat) {
      group.Start(Operation::InMemory(
          {{pieces}, pieces, collective::Bracketing::InRankOrder(group.size())}));
    } else if (context_.bf16_gradients && pieces[0].scalar_type() == at::kFloat) {
      SendNarrowed(pieces[0], /*has_tail=*/bucket + 1 == context_.gradients.bucket_count());
    } else {
      group.Start(Operation::AllReduce(pieces[0]));
    }
  }

  // Sends the gradients as bfloat16. The tail has to stay exact, so here it takes a collective of
  // its own.
  void SendNarrowed(const at::Tensor& whole, bool has_tail) {
    const at::Tensor& tail = context_.gradients.tail();
    const at::Tensor values = whole.narrow(0, 0, whole.numel() - (has_tail ? tail.numel() : 0));
    if (values.numel() > 0) {
      context_.group.Start(
          Operation::AllReduce(narrowed_.emplace_back(values, values.to(at::kBFloat16)).second));
    }
    if (has_tail) context_.group.Start(Operation::AllReduce(tail));
  }

  const Context context_;
  // Each float32 bucket that was sent as bfloat16, and the copy that was sent.
  std::vector<std::pair<at::Tensor, at::Tensor>> narrowed_;
};

}  // namespace

std::unique_ptr<Reducer> MakeOverlappingReducer(const Reducer::Context& context) {
  return std::make_unique<OverlappingReducer>(context);
}

}  // namespace lockstep::engine
