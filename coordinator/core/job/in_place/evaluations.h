#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include <absl/time/time.h>

#include "common/base/ids.h"
#include "coordinator/core/job/event_log.h"
#include "coordinator/record.pb.h"

namespace lockstep::coordinator {

// Evaluations assigns an evaluation's batches to the trainers that ask, and remembers the results.
//
// A trainer gets a share, reports it, and gets the next. Shares shrink as the work runs out, so
// that fast and slow trainers finish together. Each batch counts once, and the batches are summed
// in order, so the result does not depend on who computed what.
//
// InPlaceRecovery owns this object. It is not thread-safe.
class Evaluations {
 public:
  using Records = google::protobuf::RepeatedPtrField<EvaluationRecord>;

  // The results are kept in `records`. Both references must outlive this object.
  Evaluations(Records& records, EventLog& event_log) : records_(records), event_log_(event_log) {}

  // Takes the results of a trainer that holds the job's state, and assigns it more batches.
  void OnStatus(const TrainerId& trainer, const v1::EvaluationStatus& status, int world_size,
                absl::Time now);
  // Makes a trainer's share available to the others.
  void Release(const TrainerId& trainer);
  // Forgets the evaluations of states after `step`, which no longer exist.
  void ContinueFrom(int64_t step);
  // Frees the predictions and the evaluation under way, when no trainer is left to ask for them.
  void DropPredictions();
  // Frees the results too, when the job has ended.
  void Clear();

  v1::EvaluationOrders Orders(const TrainerId& trainer, const v1::EvaluationStatus& status,
                              bool holds_state) const;
  // Returns the first result after the steps of `epoch`, or null.
  const v1::Scores* ScoresAfter(int64_t epoch) const;

 private:
  // This is the evaluation under way. It is not stored, so a new coordinator assigns it again.
  struct Open {
    v1::CallKey key;
    int64_t batches = 0;
    std::map<int64_t, v1::BatchResult> results;
    // The batches from this one on have never been assigned.
    int64_t next = 0;
    // These batches were assigned and then released.
    std::vector<int64_t> returned;
    std::map<TrainerId, std::vector<int64_t>> shares;
  };

  // These are a finished evaluation's predictions, by batch. They are not stored either.
  struct Gathered {
    v1::CallKey key;
    std::vector<std::string> batches;
    size_t bytes = 0;
  };

  const EvaluationRecord* Find(const v1::CallKey& key) const;
  const EvaluationRecord* FindForLatecomer(const v1::CallKey& key) const;
  void AddPredictions(const v1::CallKey& key, const v1::EvaluationStatus& status,
                      v1::EvaluationOrders& orders) const;
  static void FillShare(Open& open, int world_size, std::vector<int64_t>& share);
  void Complete(Open& open, const v1::EvaluationStatus& status, absl::Time now);
  void TrimPredictions();

  Records& records_;
  EventLog& event_log_;
  std::optional<Open> open_;
  // These all belong to the last step that had an evaluation.
  std::vector<Gathered> gathered_;
};

}  // namespace lockstep::coordinator
