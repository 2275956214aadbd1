// Tells two interleaved spirals apart, with a model and an optimizer from libtorch.

#include <iostream>
#include <numbers>

#include <ATen/CPUGeneratorImpl.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include "lockstep/lockstep.h"

namespace {

class Spirals final : public lockstep::Dataset {
 public:
  explicit Spirals(int64_t size) : labels_(torch::randint(2, {size}, torch::kLong)) {
    const torch::Tensor radius = (torch::rand({size}) * 2) + 0.2;
    const torch::Tensor angle = (radius + labels_) * std::numbers::pi;
    points_ = torch::stack({radius * angle.cos(), radius * angle.sin()}, 1);
  }

  int64_t size() const override { return labels_.size(0); }

  lockstep::Batch get(std::span<const int64_t> indices,
                      std::span<const uint64_t> seeds) const override {
    const torch::Tensor rows = torch::tensor(at::IntArrayRef(indices.data(), indices.size()));
    const torch::Tensor jitter =
        at::randn({rows.size(0), 2}, at::detail::createCPUGenerator(seeds[0]));
    return {points_.index_select(0, rows) + (0.02 * jitter), labels_.index_select(0, rows)};
  }

 private:
  torch::Tensor labels_;
  torch::Tensor points_;
};

struct Net : torch::nn::Module {
  torch::Tensor Forward(const torch::Tensor& x) { return head(hidden(input(x).relu()).relu()); }

  torch::nn::Linear input = register_module("input", torch::nn::Linear(2, 64));
  torch::nn::Linear hidden = register_module("hidden", torch::nn::Linear(64, 64));
  torch::nn::Linear head = register_module("head", torch::nn::Linear(64, 2));
};

void Train() {
  torch::manual_seed(0);
  const Spirals train(4096);
  const Spirals test(512);
  Net model;
  model.to(lockstep::device());
  torch::optim::Adam optimizer(model.parameters(), 0.01);
  lockstep::Run run(model, optimizer, train,
                    {.global_batch = 128, .micro_batch = 32, .reproducible = true});

  const auto loss = [&](const lockstep::Batch& batch) {
    const torch::Tensor scores = model.Forward(batch[0]);
    return lockstep::Loss{
        .value = torch::cross_entropy_loss(scores, batch[1]),
        .metrics = {{"accuracy", scores.argmax(1).eq(batch[1]).mean(torch::kFloat)}}};
  };
  for (const lockstep::Epoch& epoch : run.epochs(8)) {
    for ([[maybe_unused]] const lockstep::Step& step : epoch.steps(loss)) optimizer.step();
    const double accuracy = run.evaluate(test, loss, {.name = "test"}).means.at("accuracy");
    if (accuracy > run.values()["best"]) {
      run.values()["best"] = accuracy;
      run.save("best");
    }
  }
  run.log({{"best_accuracy", run.values()["best"]}});
}

}  // namespace

int main() {
  try {
    Train();
  } catch (const std::exception& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}
