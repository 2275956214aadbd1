#pragma once

#include <any>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

// The interfaces through which the engine gets batches, whether from C++ or from Python. The engine
// never looks into a batch.
namespace lockstep::engine {

// The samples of one batch, and a seed for the augmentation of each.
struct BatchIndices {
  std::vector<int64_t> indices;
  std::vector<uint64_t> seeds;
};

// Returns each batch's indices in turn, and then nothing. It may be called on any one thread.
using BatchSampler = std::function<std::optional<BatchIndices>()>;

struct LoadedBatch {
  // Only the data source and the loss function know this value's type.
  std::any batch;
  int64_t samples = 0;
};

// Loads a sampler's batches ahead of their use, as a DataLoader's iterator does. One thread calls
// it.
class BatchIterator {
 public:
  virtual ~BatchIterator() = default;

  // Returns the next batch, on the device. Rethrows whatever sampling or loading that batch threw.
  // It may draw from the global generators.
  virtual LoadedBatch Next() = 0;
  // Starts moving the next batch to the device. The engine calls this just before the host waits
  // for the device. An exception is kept for Next() to throw.
  virtual void Prefetch() {}
};

// A data set whose samples can be loaded by index.
class DataSource {
 public:
  virtual ~DataSource() = default;

  virtual int64_t size() const = 0;
  // Returns an iterator over the sampler's batches. Earlier iterators must not be used afterwards.
  virtual std::unique_ptr<BatchIterator> Open(BatchSampler sampler) = 0;
};

}  // namespace lockstep::engine
