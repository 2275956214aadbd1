#pragma once

#include <any>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <variant>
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

// How far a lane of a stream has been read. Only the stream knows what the two numbers mean.
struct LaneCursor {
  bool operator==(const LaneCursor&) const = default;

  int64_t shard = 0;
  int64_t sample = 0;
  bool ended = false;
};

struct LoadedBatch {
  // Only the data source and the loss function know this value's type.
  std::any batch;
  int64_t samples = 0;
  // A lane's batch says where the lane goes on.
  LaneCursor next;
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

// Loads the batches of some lanes ahead of their use. One thread calls it.
class LaneReader {
 public:
  virtual ~LaneReader() = default;

  // Returns the lane's next batch, on the device. The last one's cursor has ended. A lane that is
  // empty gives one batch without samples.
  virtual LoadedBatch Read(int64_t lane) = 0;
  // This is as in BatchIterator.
  virtual void Prefetch() {}
};

// Data that can only be read in order. It is cut into *lanes*, as many as a step has micro-batches.
// What a lane gives depends on the epoch and the cursor alone, so any trainer can take it over.
class StreamSource {
 public:
  virtual ~StreamSource() = default;

  // Returns a reader of the given lanes. Earlier readers must not be used afterwards.
  virtual std::unique_ptr<LaneReader> Open(int64_t epoch,
                                           const std::map<int64_t, LaneCursor>& cursors) = 0;
};

// What a job trains on.
using TrainingData = std::variant<DataSource*, StreamSource*>;

}  // namespace lockstep::engine
