// A user's program, as the system tests need one: it writes down what it sees, and can misbehave on
// cue. It works in the current folder, where it reads x.npy, y.npy and probe.json, and appends one
// JSON object per observation to probe-PID.jsonl. tests/system/harness/probe.py has the Python twin
// of its model and describes the settings.

#include <unistd.h>

#include <cstdlib>
#include <iostream>
#include <string>

#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>

#include "lockstep/lockstep.h"
#include "tests/programs/probe.h"
#include "worker/builtin/array.h"
#include "worker/torch_types.h"

namespace {

using probe::Json;
using probe::Note;
using probe::Reach;
using probe::Settings;

constexpr int64_t kFeatures = 4;
constexpr int64_t kClasses = 3;

std::vector<double> Values(const at::Tensor& tensor) {
  const at::Tensor flat = tensor.detach().to(at::kCPU, at::kDouble).contiguous();
  return {flat.const_data_ptr<double>(), flat.const_data_ptr<double>() + flat.numel()};
}

at::Tensor ReadTensor(const char* path) {
  const auto array = lockstep::builtin::ReadArray(path);
  if (!array.ok()) lockstep::fail(array.status().message());
  return at::from_blob(const_cast<char*>(array->data.bytes.data()), array->shape,
                       lockstep::TypeNamed(array->dtype))
      .clone();
}

// Inputs of [samples, tokens, features], and a label or -100 for each token.
class Data final : public lockstep::Dataset {
 public:
  explicit Data(int64_t limit)
      : x_(ReadTensor("x.npy").slice(0, 0, limit)), y_(ReadTensor("y.npy")) {}

  int64_t size() const override { return x_.size(0); }

  lockstep::Batch get(std::span<const int64_t> indices,
                      std::span<const uint64_t> /*seeds*/) const override {
    const at::Tensor ids = at::tensor(at::IntArrayRef(indices.data(), indices.size()));
    return {x_.index_select(0, ids), y_.index_select(0, ids), ids};
  }

 private:
  at::Tensor x_;
  at::Tensor y_;
};

struct Model : torch::nn::Module {
  // A micro-batch takes the rare branch if it holds an input above 100.
  at::Tensor Forward(at::Tensor x) {
    const bool marked = x.max().item<float>() > 100;
    x = x.flatten(0, 1).clamp_max(5);
    if (Settings().value("noisy", false)) x = at::dropout(norm(x), 0.25, is_training());
    return marked ? trunk(x) + rare(x) : trunk(x);
  }

  torch::nn::Linear trunk = register_module("trunk", torch::nn::Linear(kFeatures, kClasses));
  torch::nn::Linear rare = register_module("rare", torch::nn::Linear(kFeatures, kClasses));
  torch::nn::Linear never = register_module("never", torch::nn::Linear(kFeatures, kClasses));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(kFeatures));
};

// A learning rate that the code after each epoch lowers, so it has to be part of the state.
struct Rate final : lockstep::Stateful {
  lockstep::StateDict state_dict() const override { return {{"value", value}}; }
  void load_state_dict(const lockstep::StateDict& state) override {
    lockstep::copy_state(state, state_dict());
  }

  at::Tensor value = at::full({}, 0.1, at::kDouble);
};

Json Gradients(const Model& model) {
  Json gradients;
  for (const auto& item : model.named_parameters()) {
    gradients[item.key()] = item->grad().defined() ? Json(Values(item->grad())) : Json();
  }
  return gradients;
}

void Train(const Json& settings) {
  const Data train(INT64_MAX);
  const Data test(settings.value("eval_samples", 10));
  // Unless asked otherwise each process starts from other weights, which the broadcast must undo.
  at::manual_seed(settings.value("weights_seed", static_cast<int>(getpid())));
  Model model;
  model.to(lockstep::device());
  lockstep::Sgd optimizer(model, {.momentum = settings.value("momentum", 0.0)});
  Rate rate;

  const bool odd_one_out = settings.contains("odd_seed") && access("be-odd", F_OK) == 0;
  lockstep::Run run(model, optimizer, train,
                    {.global_batch = settings.at("global_batch"),
                     .micro_batch = settings.at("micro_batch").get<int64_t>(),
                     .seed = settings.value(odd_one_out ? "odd_seed" : "seed", 0),
                     .shuffle = settings.value("shuffle", true),
                     .drop_last = settings.value("drop_last", false),
                     .reproducible = settings.value("reproducible", false),
                     .recut = settings.value("recut", true),
                     .bf16_gradients = settings.value("bf16_gradients", false)});
  run.register_state("rate", rate);

  const bool quiet = settings.value("quiet", false);
  const auto loss = [&](const lockstep::Batch& batch) {
    const bool training = model.is_training();
    const auto random = at::rand({}).item<double>();
    if (!quiet) Note({{training ? "trained" : "evaluated", Values(batch[2])}, {"random", random}});
    Reach(training ? "forward" : "evaluation");
    if (training)
      usleep(settings.value("forward_microseconds", 0) * (std::getenv("SLOW") != nullptr ? 5 : 1));
    const at::Tensor labels = batch[1].flatten();
    const at::Tensor scores = model.Forward(batch[0]);
    if (training) {
      scores.register_hook([&](const at::Tensor& /*gradient*/) { Reach("backward"); });
    }
    return lockstep::Loss{.value = at::cross_entropy_loss(scores, labels),
                          .weight = labels.ge(0).sum().item<double>(),
                          .metrics = {{"id", batch[2].mean(at::kFloat)}}};
  };

  const int64_t epochs = settings.value("epochs", 1);
  for (const lockstep::Epoch& epoch : run.epochs(epochs, settings.value("max_steps", INT64_MAX))) {
    Reach("before_steps");
    for (const lockstep::Step& step : epoch.steps(loss)) {
      probe::SetStep(step.number);
      Reach("body");
      if (settings.contains("clip")) optimizer.clip_grad_norm(settings.at("clip"));
      const lockstep::Schedule schedule{.lr = rate.value.item<double>(),
                                        .warmup_steps = settings.value("warmup_steps", 0)};
      if (!quiet) {
        Note({{"step", step.number},
              {"lr", schedule.at(step.number)},
              {"gradients", Gradients(model)}});
      }
      optimizer.step(schedule.at(step.number));
      if (step.number % settings.value("evaluate_every", INT64_MAX) == 0) {
        run.evaluate(test, loss, {.name = "interim"});
      }
      if (step.number == settings.value("break_at", 0)) break;
    }
    Reach("after_steps");
    Note({{"epoch", epoch.number}, {"scores", run.evaluate(test, loss).means}});
    rate.value.mul_(0.9);
    if (epoch.number + 1 == epochs) probe::SetStep(INT32_MAX);
  }
  Reach("after_loop");
  Note({{"weights", Values(model.trunk->weight)},
        {"scores", run.evaluate(test, loss, {.name = "final"}).means}});
}

}  // namespace

int main() {
  try {
    Train(Settings());
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
