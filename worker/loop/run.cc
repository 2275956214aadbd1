// This implements the C++ API over engine::Loop.

#include "lockstep/run.h"

#include <cerrno>

#include <ATen/ops/scalar_tensor.h>
#include <absl/strings/str_cat.h>

#include "lockstep/process.h"
#include "worker/collective/errors.h"
#include "worker/data/prefetcher.h"
#include "worker/loop/loop.h"
#include "worker/runtime/failure.h"
#include "worker/state/module.h"
#include "worker/state/torch_optimizer.h"

namespace lockstep {
namespace {

// Runs `code`, which calls the user's code. What it throws is given to the coordinator as the cause
// of this trainer's end, ahead of the errors that the end causes on its peers.
template <typename Code>
auto ReportingErrors(Code code) {
  try {
    return code();
  } catch (const Error&) {
    throw;
  } catch (const std::exception& error) {
    engine::ReportFailure({.message = collective::Summary(error)});
    throw;
  }
}

engine::AnyLossFunction OnBatches(LossFunction loss) {
  return [loss = std::move(loss)](const std::any& batch) {
    return engine::LossResult{loss(std::any_cast<const Batch&>(batch))};
  };
}

// libtorch's optimizer does not know its first rate, so a changed one looks like a decayed one.
engine::ApplyChanges WarnOfOtherRates(const Stateful& optimizer, engine::Loop& loop) {
  StateDict rates = optimizer.state_dict();
  std::erase_if(rates, [](const auto& named) { return !named.first.ends_with(".lr"); });
  return [&optimizer, &loop, rates](const engine::Resumption& /*resumption*/) {
    const StateDict loaded = optimizer.state_dict();
    for (const auto& [name, own] : rates) {
      if (loaded.at(name).equal(own)) continue;
      loop.Warn(absl::StrCat("the optimizer's ", name, " is the checkpoint's ",
                             loaded.at(name).item<double>(), ", not the program's ",
                             own.item<double>(), "; to change it, set it in the step's body"));
    }
    return engine::ApplyChanges::result_type();
  };
}

}  // namespace

struct Run::Parts {
  struct Values final : Stateful {
    StateDict state_dict() const override {
      StateDict state;
      for (const auto& [name, value] : numbers) {
        if (name != ValidUtf8(name))
          engine::FailJob("the name of the value " + name + " is not UTF-8");
        state[name] = at::scalar_tensor(value, at::kDouble);
      }
      return state;
    }

    void load_state_dict(const StateDict& state) override {
      std::erase_if(numbers, [&](const auto& entry) { return !state.contains(entry.first); });
      for (const auto& [name, value] : state) numbers[name] = value.item<double>();
    }

    std::map<std::string, double> numbers;
  };

  Parts(torch::nn::Module& module, Stateful& optimizer, const Dataset& data,
        const RunOptions& options)
      : model(module),
        train(data, device()),
        loop(model, optimizer, values, &train, options, {.name = program_invocation_short_name}) {}

  std::unique_ptr<Stateful> optimizer_adapter;
  engine::ModuleModel model;
  Values values;
  engine::DatasetSource train;
  engine::Loop loop;
};

Run::Run(torch::nn::Module& model, Stateful& optimizer, const Dataset& train,
         const RunOptions& options)
    : parts_(std::make_unique<Parts>(model, optimizer, train, options)) {}

Run::Run(torch::nn::Module& model, torch::optim::Optimizer& optimizer, const Dataset& train,
         const RunOptions& options) {
  std::unique_ptr<Stateful> adapter = engine::StateOf(optimizer);
  parts_ = std::make_unique<Parts>(model, *adapter, train, options);
  parts_->loop.SetApplyChanges(WarnOfOtherRates(*adapter, parts_->loop));
  parts_->optimizer_adapter = std::move(adapter);
}

Run::~Run() = default;

void Run::register_state(const std::string& name, Stateful& thing) {
  parts_->loop.Register(name, thing);
}

std::map<std::string, double>& Run::values() { return parts_->values.numbers; }

int64_t Run::steps_per_epoch() const { return parts_->loop.steps_per_epoch(); }

int64_t Run::total_steps() const { return parts_->loop.total_steps().value_or(INT64_MAX); }

Range<Epoch> Run::epochs(int64_t count, std::optional<int64_t> max_steps) {
  engine::Loop* loop = &parts_->loop;
  loop->Open(count, max_steps);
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
  ReportingErrors([&] { loop->OpenSteps({{.loss = OnBatches(std::move(loss))}}); });
  return {[loop] { return ReportingErrors([&] { return loop->NextStep(); }); },
          [loop](bool by_exception) { loop->LeaveSteps(by_exception); }};
}

Range<Step> Run::steps(LossFunction loss, int64_t max_steps) {
  engine::Loop* loop = &parts_->loop;
  loop->Open(INT64_MAX, max_steps);
  const auto next = [loop, loss = OnBatches(std::move(loss)), in_epoch = false]() mutable {
    return ReportingErrors([&]() -> std::optional<Step> {
      for (;; in_epoch = false) {
        if (!std::exchange(in_epoch, true)) {
          if (!loop->NextEpoch()) return std::nullopt;
          loop->OpenSteps({{.loss = loss}});
        }
        if (std::optional<Step> step = loop->NextStep()) return step;
      }
    });
  };
  return {next, [loop](bool by_exception) {
            loop->LeaveSteps(by_exception);
            loop->LeaveEpochs(by_exception);
          }};
}

Scores Run::evaluate(const Dataset& data, const LossFunction& loss,
                     const EvaluateOptions& options) {
  engine::DatasetSource source(data, device());
  return ReportingErrors([&] { return parts_->loop.Evaluate(source, OnBatches(loss), options); });
}

void Run::save(const std::optional<std::string>& tag,
               const std::map<std::string, std::string>& files) {
  parts_->loop.Save(tag, files);
}

void Run::log(const std::map<std::string, double>& figures) { parts_->loop.Log(figures); }

bool Run::is_leader() const { return parts_->loop.IsLeader(); }

}  // namespace lockstep
