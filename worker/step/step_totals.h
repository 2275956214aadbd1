#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "lockstep/run.h"
#include "worker/step/gradients.h"

namespace lockstep::engine {

// What one trainer can ask of all within a step's reduction.
struct Requests {
  // All halt after the step.
  bool halt = false;
  // All compare their whole states after the step.
  bool compare = false;
  // The trainer has computed nothing, and all compare their states before they begin the step anew.
  bool interrupt = false;
};

// What all trainers know about a step once its reduction is done.
struct Totals {
  double weight = 0;
  // Weighted means, if the weight is not zero.
  double loss = 0;
  std::map<std::string, double> metrics;
  // What any trainer has asked for.
  Requests requests;
  // The trainers' Remarks::layout or Remarks::spot_check were not all the same.
  bool layouts_differ = false;
  bool parameters_differ = false;
  // Some weight that was taken on trust was not a positive number, so nothing else here holds.
  bool bad_weight = false;
  // Some loss or gradient was not finite; and whose, if only one trainer's.
  bool non_finite = false;
  std::optional<int> culprit;
  std::vector<bool> used;
  // See Gradients::sparse_dims().
  std::vector<int64_t> sparse_dims;
  // Each rank's Remarks::pace.
  std::vector<float> paces;
  // Micro-batch 0's buffers, as Buffers::Pack() gave them.
  at::Tensor buffers;
};

// What a trainer tells the others within a step's reduction.
struct Remarks {
  int rank = 0;
  Requests requests;
  // Its seconds per micro-batch in the step before, or 0.
  float pace = 0;
  // A hash of what it reduces where, and a digest of this step's part of its parameters. Both count
  // only if the second is defined.
  uint64_t layout = 0;
  at::Tensor spot_check;
};

// Writes a trainer's small values into the gradients' tail, and reads their sums back. Everything
// but the loss and the metrics is a whole number below 2^24 or is added to zeros, which float32
// does exactly. Nothing here waits for the device.
class Tally {
 public:
  Tally(std::vector<std::string> metrics, int64_t parameters, int trainers, int64_t packed_buffers,
        c10::Device device);

  int64_t size() const { return host_size_ + device_size_ + packed_buffers_; }

  void Clear();
  // `loss` must have exactly the metrics that were named.
  void Add(const Loss& loss, double weight);
  // The same with a float64 scalar on the device, which is taken on trust to be positive.
  void Add(const Loss& loss, const at::Tensor& weight);
  void SetBuffers(at::Tensor packed) { buffers_ = std::move(packed); }

  // `gradients` must be sealed.
  void Write(const Gradients& gradients, const Remarks& remarks) const;
  // Starts copying the sums to the host. Read() may follow once the current stream has done that.
  void Download(const at::Tensor& tail);
  Totals Read() const;

 private:
  void CheckMetrics(const Loss& loss) const;
  void WriteDeviceWeights(const at::Tensor& tail) const;

  const std::vector<std::string> metrics_;
  const c10::Device device_;
  const int64_t parameters_;
  const int64_t paces_offset_;
  const int64_t host_size_;
  const int64_t device_size_;
  const int64_t packed_buffers_;

  double weight_ = 0;
  std::vector<at::Tensor> device_weights_;
  at::Tensor sums_;
  at::Tensor buffers_;
  // What Download() leaves for Read().
  at::Tensor downloaded_;
  at::Tensor summed_buffers_;
};

// The loss and then the metrics in the order of their names, detached, as one float32 vector.
at::Tensor StackValues(const Loss& loss, c10::Device device);

}  // namespace lockstep::engine
