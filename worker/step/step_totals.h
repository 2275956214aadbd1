#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/run.h"
#include "worker/data/source.h"
#include "worker/protocol/step_requests.h"
#include "worker/step/gradients.h"

// The small values that travel with a step's gradients: the loss, the metrics, and the flags and
// timings by which trainers agree on what to do next.
namespace lockstep::engine {

// What one micro-batch has taken from its lane of a stream.
struct Receipt {
  int64_t samples = 0;
  LaneCursor next;
};

// What all trainers know about a step once its reduction is done.
struct StepTotals {
  double weight = 0;
  // These are weighted means, and are valid if the weight is not zero.
  double loss = 0;
  std::map<std::string, double> metrics;
  // Each request is set if any trainer has made it.
  StepRequests requests;
  // True if the trainers' RankReport::layout or RankReport::spot_check were not all the same.
  bool layouts_differ = false;
  bool parameters_differ = false;
  // True if a weight that was assumed to be positive was not. The step's sums are then invalid.
  bool bad_weight = false;
  // True if some loss or gradient was not finite. The rank is set if that happened on one trainer
  // only.
  bool non_finite = false;
  std::optional<int> non_finite_rank;
  // True in place of `non_finite` if the loss is scaled. A lower scale may be the cure, even for
  // the loss itself, as with a gradient penalty.
  bool overflowed = false;
  // Tells for each trainable parameter whether any trainer had a gradient for it.
  std::vector<bool> used;
  // This is Gradients::sparse_dims() over all trainers.
  std::vector<int64_t> sparse_dims;
  // This is each rank's RankReport::micro_batch_seconds.
  std::vector<float> timings;
  // A stream has one of these for each micro-batch.
  std::vector<Receipt> receipts;
  // These are micro-batch 0's buffers, as Buffers::Pack() gave them.
  at::Tensor buffers;
};

// What a trainer tells the others within a step's reduction.
struct RankReport {
  int rank = 0;
  StepRequests requests;
  // The trainer's seconds per micro-batch in the step before, or 0 if that was not measured.
  float micro_batch_seconds = 0;
  // A hash of where the trainer puts each tensor in the reduction, and the digest of this step's
  // SpotCheck. Both are compared only if `spot_check` is defined.
  uint64_t layout = 0;
  at::Tensor spot_check;
};

// Packs a trainer's small values into the tail of the gradients, and reads their sums back as
// StepTotals. Everything but the loss and the metrics is a whole number below 2^24 or is added only
// to zeros, so float32 sums it exactly.
//
// A step calls Clear(), Add() for each micro-batch, and Write(), and after the reduction Download()
// and Read(). No method waits for the device. Not thread-safe.
class TailPacker {
 public:
  TailPacker(std::vector<std::string> metrics, int64_t parameters, int trainers,
             int64_t packed_buffers, c10::Device device, int64_t receipts = 0);

  // Returns the number of float32 elements that the tail needs.
  int64_t size() const { return host_size_ + device_size_ + packed_buffers_; }

  // Expects other metrics from now on, which must be no more than the constructor was given.
  void Expect(const std::vector<std::string>& metrics);
  void Clear();
  // Adds one micro-batch. Fails the job unless `loss` has exactly the expected metrics.
  void Add(const Loss& loss, double weight);
  // Does the same with a float64 scalar on the device, which is assumed to be positive.
  void Add(const Loss& loss, const at::Tensor& weight);
  void SetBuffers(at::Tensor packed) { buffers_ = std::move(packed); }
  void SetReceipt(int64_t micro_batch, Receipt receipt) { receipts_[micro_batch] = receipt; }

  // Fills the tail of `gradients`, whose buckets must all be sealed.
  void Write(const Gradients& gradients, const RankReport& report) const;
  // Starts copying the sums to the host. Read() may follow once the current stream has done that.
  void Download(const at::Tensor& tail);
  StepTotals Read() const;

 private:
  void CheckMetrics(const Loss& loss) const;
  void WriteDeviceWeights(const at::Tensor& tail) const;

  std::vector<std::string> metrics_;
  const c10::Device device_;
  const int64_t parameters_;
  const int64_t receipts_offset_;
  const int64_t timings_offset_;
  const int64_t host_size_;
  const int64_t device_size_;
  const int64_t packed_buffers_;

  double weight_ = 0;
  std::vector<at::Tensor> device_weights_;
  at::Tensor sums_;
  // This is the part of `sums_` that the expected metrics use.
  at::Tensor used_sums_;
  at::Tensor buffers_;
  std::map<int64_t, Receipt> receipts_;
  // Download() leaves these for Read().
  at::Tensor downloaded_;
  at::Tensor summed_buffers_;
};

// Returns the loss and then the metrics in the order of their names, detached, as one float32
// vector.
at::Tensor StackValues(const Loss& loss, c10::Device device);

}  // namespace lockstep::engine
