#include "worker/builtin/train.h"

#include <algorithm>
#include <iostream>

#include <absl/strings/str_join.h>

#include "common/base/messages.h"
#include "common/base/status.h"
#include "common/job/batch_sizes.h"
#include "common/job/fingerprint.h"
#include "lockstep/lockstep.h"
#include "worker/builtin/datasets.h"
#include "worker/builtin/models.h"
#include "worker/collective/errors.h"

namespace lockstep::builtin {
namespace {

std::unique_ptr<Optimizer> MakeOptimizer(const v1::OptimizerSpec& spec, const Network& network) {
  if (spec.kind() == "sgd") {
    return std::make_unique<Sgd>(network,
                                 SgdOptions{spec.momentum(), spec.weight_decay(), spec.nesterov()});
  }
  return std::make_unique<AdamW>(
      network, AdamWOptions{{spec.betas(0), spec.betas(1)}, spec.eps(), spec.weight_decay()});
}

RunOptions MakeRunOptions(const v1::JobSpec& spec, JobFingerprint data) {
  // The engine records its own options. These are the other keys that a resume compares.
  v1::JobSpec fixed;
  *fixed.mutable_model() = spec.model();
  if (VocabSize(spec.model()) == kByteValues) fixed.mutable_model()->clear_vocab_size();
  *fixed.mutable_optimizer() = spec.optimizer();
  *fixed.mutable_schedule() = spec.schedule();
  if (spec.has_clip_grad_norm()) fixed.set_clip_grad_norm(spec.clip_grad_norm());
  data.merge(Flatten(fixed));
  return {.global_batch = spec.global_batch(),
          .micro_batch = spec.micro_batch(),
          .seed = spec.seed(),
          .shuffle = spec.shuffle(),
          .drop_last = spec.drop_last(),
          .bf16 = spec.precision() == "bf16",
          .reproducible = spec.reproducible(),
          .definition = std::move(data),
          .recut = BatchSizes::Of(spec).recut,
          .bf16_gradients = spec.bf16_gradients()};
}

// BatchNorm after a linear layer has no variance to divide by in a micro-batch of one.
absl::Status CheckBatchNorm(const v1::JobSpec& spec, int64_t samples) {
  if (spec.model().kind() != "mlp" || !spec.model().batch_norm()) return absl::OkStatus();
  if (spec.micro_batch() == 1) {
    return BadInput("model.batch_norm needs a micro_batch of at least 2; raise it");
  }
  const int64_t last_step = spec.drop_last() ? 0 : samples % spec.global_batch();
  if (last_step == 0 || last_step >= 2 * (spec.global_batch() / spec.micro_batch())) {
    return absl::OkStatus();
  }
  return BadInput("an epoch's last step has ", last_step,
                  " samples, which leaves one alone in a micro-batch, and model.batch_norm cannot "
                  "train on that; set drop_last: true");
}

}  // namespace

Schedule MakeSchedule(const v1::JobSpec& spec, int64_t job_steps) {
  const v1::ScheduleSpec& given = spec.schedule();
  Schedule schedule{
      .lr = spec.optimizer().lr(), .warmup_steps = given.warmup_steps(), .min_lr = given.min_lr()};
  if (given.kind() == "cosine") {
    schedule.cosine_until = given.has_total_steps() ? given.total_steps() : job_steps;
  }
  return schedule;
}

absl::Status Train(const v1::JobSpec& spec) {
  ASSIGN_OR_RETURN(Split train, LoadSplit(spec.data().train(), "data.train", spec));
  Split eval;
  if (spec.data().has_eval()) {
    ASSIGN_OR_RETURN(eval, LoadSplit(spec.data().eval(), "data.eval", spec));
    if (eval.sample_shape != train.sample_shape) {
      return BadInput("data.eval has samples of ", absl::StrJoin(eval.sample_shape, "x"),
                      ", but data.train of ", absl::StrJoin(train.sample_shape, "x"),
                      "; give files that belong together");
    }
    train.fingerprint.merge(eval.fingerprint);
  }
  for (const Split* split : {&train, &eval}) {
    for (const std::string& warning : split->warnings)
      std::cerr << "lockstep: warning: " + warning + "\n";
  }
  RETURN_IF_ERROR(CheckBatchNorm(spec, train.dataset->size()));

  at::manual_seed(spec.seed());
  std::shared_ptr<Network> network;
  std::unique_ptr<Optimizer> optimizer;
  const c10::Device home = device();
  try {
    ASSIGN_OR_RETURN(network, MakeNetwork(spec.model(), train.sample_shape));
    network->to(home);
    optimizer = MakeOptimizer(spec.optimizer(), *network);
  } catch (const c10::Error& error) {
    return BadInput("the model cannot be built on this device; make it smaller (",
                    collective::Summary(error), ")");
  }

  const auto loss = [&](const Batch& batch) {
    const at::Tensor scores = network->Forward(batch[0]).flatten(0, -2);
    const bool soft = batch[1].is_floating_point();
    const at::Tensor targets = soft ? batch[1] : batch[1].view(-1);
    Loss result{.value = at::cross_entropy_loss(scores, targets)};
    if (!network->is_training()) {
      result.metrics["accuracy"] =
          scores.argmax(1).eq(soft ? targets.argmax(1) : targets).mean(at::kFloat);
    }
    return result;
  };

  Run run(*network, *optimizer, *train.dataset, MakeRunOptions(spec, train.fingerprint));
  const int64_t epochs = spec.has_epochs() ? spec.epochs() : INT64_MAX;
  const int64_t max_steps = spec.has_max_steps() ? spec.max_steps() : INT64_MAX;

  for (const Epoch& epoch : run.epochs(epochs, max_steps)) {
    const Schedule schedule = MakeSchedule(spec, run.total_steps());
    for (const Step& step : epoch.steps(loss)) {
      if (spec.has_clip_grad_norm()) optimizer->clip_grad_norm(spec.clip_grad_norm());
      optimizer->step(schedule.at(step.number));
    }
    if (eval.dataset != nullptr) run.evaluate(*eval.dataset, loss);
  }
  return absl::OkStatus();
}

}  // namespace lockstep::builtin
