#pragma once

#include <any>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <vector>

// Where batches come from, in whichever language. The engine never looks into one.
namespace lockstep::engine {

// The samples of one batch, and a seed for the augmentation of each.
struct Picks {
  std::vector<int64_t> indices;
  std::vector<uint64_t> seeds;
};

// Gives each batch's picks in turn, and then nothing. It may be called on any one thread.
using Plan = std::function<std::optional<Picks>()>;

struct Loaded {
  std::any batch;
  int64_t samples = 0;
};

// Loads a plan's batches ahead of their use.
class Feed {
 public:
  virtual ~Feed() = default;

  // The plan's next batch, on the device. Rethrows what planning or loading it threw. It may draw
  // from the global generators.
  virtual Loaded Next() = 0;
  // The host is about to wait for the device, so the next batch should set out for it now. What
  // that throws is kept for Next().
  virtual void Prefetch() {}
};

class Source {
 public:
  virtual ~Source() = default;

  virtual int64_t size() const = 0;
  // A feed is of no more use once the next has been opened.
  virtual std::unique_ptr<Feed> Open(Plan plan) = 0;
};

}  // namespace lockstep::engine
