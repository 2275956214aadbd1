#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/v1/trainer.pb.h"
#include "worker/protocol/reporter.h"

namespace lockstep::engine {

// A trainer's part in one evaluation, whose batches the coordinator shares out. It needs no process
// group, so it goes on through any change of membership. Like TrainerProtocol it does no I/O, and
// is not thread-safe.
class EvaluationProtocol {
 public:
  enum class Action : uint8_t {
    // Call again once the orders have changed.
    kWait,
    // Compute the batches of share(), or the first few of them, and call OnComputed().
    kComputeShare,
    // Compute all batches here, which ends the evaluation. Scores in the orders take precedence.
    kComputeAll,
    // A page of predictions has come, which counts as progress. Call again for the next.
    kNextPage,
    // The orders hold the scores, and TakePredictions() gives the predictions.
    kProceed,
  };

  // Enters the evaluation that `description` names. `reporter` must outlive the protocol.
  EvaluationProtocol(Reporter& reporter, const v1::EvaluationStatus& description);
  EvaluationProtocol(const EvaluationProtocol&) = delete;
  EvaluationProtocol& operator=(const EvaluationProtocol&) = delete;
  ~EvaluationProtocol();

  Action Next(const v1::TrainerOrders& orders);

  const std::vector<int64_t>& share() const { return share_; }
  void OnComputed(const std::vector<v1::BatchResult>& results);
  // Returns each batch's encoded predictions, or none if the evaluation has none.
  std::vector<std::string> TakePredictions() { return std::move(predictions_); }

 private:
  Reporter& reporter_;
  const v1::CallKey key_;
  const int64_t batches_;
  std::vector<int64_t> share_;
  std::vector<std::string> predictions_;
};

}  // namespace lockstep::engine
