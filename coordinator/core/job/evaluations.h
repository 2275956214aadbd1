#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "coordinator/core/job/event_log.h"
#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// Deals an evaluation's batches to the trainers that ask, and remembers the results.
//
// A trainer gets a share, reports it, and gets the next. Shares shrink as the work runs out, so
// that fast and slow trainers finish together. Each batch counts once, and the batches are summed
// in order, so the result does not depend on who computed what.
class Evaluations {
 public:
  // Keeps its results in `job`. Both arguments must outlive it.
  Evaluations(JobRecord& job, EventLog& journal) : job_(job), event_log_(journal) {}

  // Takes the results of a trainer that holds the job's state, and deals it more.
  void Follow(const std::string& trainer, const v1::EvaluationStatus& status, absl::Time now);
  // Makes a lost trainer's share available to the others.
  void Release(const std::string& trainer);
  // Forgets the evaluations of states after `step`, which no longer exist.
  void ContinueFrom(int64_t step);
  // Frees the predictions and the evaluation under way, when no trainer is left to ask for them.
  void DropPredictions();

  v1::EvaluationOrders Orders(const std::string& trainer, const v1::EvaluationStatus& status,
                              bool holds_state) const;
  // The first result after the steps of `epoch`, or null.
  const v1::Scores* ScoresAfter(int64_t epoch) const;

 private:
  // The evaluation under way. It is not stored: a new coordinator deals it again.
  struct Open {
    v1::CallKey key;
    int64_t batches = 0;
    std::map<int64_t, v1::BatchResult> results;
    // Batches from here on were never dealt.
    int64_t next = 0;
    std::vector<int64_t> returned;
    std::map<std::string, std::vector<int64_t>> shares;
  };

  // A finished evaluation's predictions, by batch. They are not stored either.
  struct Gathered {
    v1::CallKey key;
    std::vector<std::string> batches;
    size_t bytes = 0;
  };

  const EvaluationRecord* Find(const v1::CallKey& key) const;
  void AddPredictions(const v1::EvaluationStatus& status, v1::EvaluationOrders& orders) const;
  void Deal(Open& open, std::vector<int64_t>& share) const;
  void Complete(Open& open, const v1::EvaluationStatus& status, absl::Time now);
  void TrimPredictions();

  JobRecord& job_;
  EventLog& event_log_;
  std::optional<Open> open_;
  // Those of the last step that had an evaluation.
  std::vector<Gathered> gathered_;
};

}  // namespace lockstep::coordinator
