#include "worker/engine/reducer.h"
#include "worker/engine/sampler.h"

namespace lockstep::engine {
namespace {

class OverlappingReducer final : public Reducer {
 public:
  explicit OverlappingReducer(const Context& context)
      : context_(context),
        last_(ShareOf(context.micro_batches, context.group.rank(), context.group.size()).end - 1) {}

  void Backward(int64_t micro_batch, const at::Tensor& loss, double scale) override {
    if (micro_batch == last_) {
      context_.gradients.Backward(loss, scale, [this](size_t bucket) { Send(bucket); });
    } else {
      context_.gradients.Backward(loss, scale);
    }
  }

  void EndMicroBatch(int64_t /*micro_batch*/) override {}

  absl::Status Finish() override {
    const size_t first = context_.gradients.SealRest();
    context_.tally.Write(context_.gradients, context_.group.rank(), context_.halt);
    for (size_t bucket = first; bucket < context_.gradients.buckets().size(); ++bucket) {
      Send(bucket);
    }
    return context_.group.Wait();
  }

 private:
  void Send(size_t bucket) {
    context_.group.Start(collective::Operation::AllReduce(context_.gradients.buckets()[bucket]));
  }

  const Context context_;
  const int64_t last_;
};

}  // namespace

std::unique_ptr<Reducer> MakeOverlappingReducer(const Reducer::Context& context) {
  return std::make_unique<OverlappingReducer>(context);
}

}  // namespace lockstep::engine
