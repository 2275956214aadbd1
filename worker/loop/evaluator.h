#pragma once

#include <cstdint>
#include <string>

#include "lockstep/run.h"
#include "worker/rpc/coordinator_client.h"
#include "worker/state/layout.h"
#include "worker/state/model.h"
#include "worker/step/forward.h"

namespace lockstep::engine {

// The inputs of one call of Run::evaluate. Batch i holds the samples from i * batch_size on.
struct Evaluation {
  Model& model;
  const Layout& layout;
  DataSource& data;
  const AnyLossFunction& loss;
  Numerics numerics;
  int64_t batch_size;
  int64_t seed;
  std::string name;
  // The call's place in the program, by which the coordinator matches the trainers' calls.
  v1::CallKey key;
};

// Computes the batches that the coordinator assigns to this trainer, and returns the joint result.
// It needs no process group, so it goes on through any change of membership. If `coordinator` is
// null, this trainer computes all batches.
Scores Evaluate(const Evaluation& evaluation, CoordinatorClient* coordinator);

}  // namespace lockstep::engine
