#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include <absl/status/statusor.h>

#include "common/os/files.h"

namespace lockstep::snapshots {

// A Part is a piece of a shard: a file without a name in /dev/shm. The kernel frees it with its
// last descriptor, so even a worker that is killed leaves nothing behind.
class Part {
 public:
  // Returns a part for Append() to fill with `bytes`, in the memory of `spare` if that is valid.
  // ResourceExhausted means that this would leave too little room.
  static absl::StatusOr<Part> Create(uint64_t bytes, Descriptor spare);
  explicit Part(Descriptor file) : file_(std::move(file)) {}

  absl::Status Append(std::string_view bytes) const;
  absl::StatusOr<MappedFile> Map() const;
  int fd() const { return file_.get(); }
  // Returns a path at which this process can open the file again.
  std::string path() const;

 private:
  Descriptor file_;
};

// A part is shared once it is whole, and never changes then.
using SharedPart = std::shared_ptr<const Part>;

// Returns whether `name` can name a part, and so a file.
bool IsPartName(std::string_view name);

}  // namespace lockstep::snapshots
