#include "worker/protocol/evaluation_protocol.h"

#include <algorithm>

#include "common/base/messages.h"

namespace lockstep::engine {

EvaluationProtocol::EvaluationProtocol(Reporter& reporter, const v1::EvaluationStatus& description)
    : reporter_(reporter), key_(description.key()), batches_(description.batches()) {
  reporter_.Update([&](v1::TrainerStatus& status) { *status.mutable_evaluation() = description; });
}

EvaluationProtocol::~EvaluationProtocol() {
  reporter_.Update([](v1::TrainerStatus& status) { status.clear_evaluation(); });
}

EvaluationProtocol::Action EvaluationProtocol::Next(const v1::TrainerOrders& orders) {
  const v1::EvaluationOrders& mine = orders.evaluation();
  if (!Same(mine.key(), key_)) return Action::kWait;
  if (mine.alone()) return Action::kComputeAll;
  if (mine.has_scores()) {
    // The predictions come a page at a time, and each report asks for the next page.
    if (mine.predictions_from() != std::ssize(predictions_)) return Action::kWait;
    predictions_.insert(predictions_.end(), mine.predictions().begin(), mine.predictions().end());
    if (predictions_.empty() || std::ssize(predictions_) >= batches_) return Action::kProceed;
    OnComputed({});
    return Action::kNextPage;
  }
  if (mine.share().empty() || std::ranges::equal(mine.share(), share_)) return Action::kWait;
  share_.assign(mine.share().begin(), mine.share().end());
  return Action::kComputeShare;
}

void EvaluationProtocol::OnComputed(const std::vector<v1::BatchResult>& results) {
  reporter_.Update([&](v1::TrainerStatus& status) {
    status.mutable_evaluation()->mutable_results()->Assign(results.begin(), results.end());
    status.mutable_evaluation()->set_gathered(std::ssize(predictions_));
  });
}

}  // namespace lockstep::engine
