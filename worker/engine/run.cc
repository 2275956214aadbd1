#include "lockstep/run.h"

#include "worker/engine/loop.h"

namespace lockstep {

Run::Run(torch::nn::Module& model, Stateful& optimizer, const Dataset& train, RunOptions options)
    : loop_(std::make_unique<engine::Loop>(model, optimizer, train, std::move(options))) {}

Run::~Run() = default;

void Run::register_state(const std::string& name, Stateful& thing) { loop_->Register(name, thing); }

int64_t Run::steps_per_epoch() const { return loop_->steps_per_epoch(); }

Range<Epoch> Run::epochs(int64_t count) {
  engine::Loop* loop = loop_.get();
  loop->Open(count);
  return {[loop]() -> std::optional<Epoch> {
            if (const std::optional<int64_t> number = loop->NextEpoch()) {
              return Epoch(*loop, *number);
            }
            return std::nullopt;
          },
          [loop](bool by_exception) { loop->LeaveEpochs(by_exception); }};
}

Range<Step> Epoch::steps(LossFunction loss) const {
  engine::Loop* loop = loop_;
  loop->OpenSteps(std::move(loss));
  return {[loop] { return loop->NextStep(); },
          [loop](bool by_exception) { loop->LeaveSteps(by_exception); }};
}

Scores Run::evaluate(const Dataset& data, const LossFunction& loss, const std::string& name) {
  return loop_->Evaluate(data, loss, name);
}

}  // namespace lockstep
