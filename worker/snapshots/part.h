#pragma once

#include <cstdint>
#include <memory>
#include <string_view>

#include <absl/status/statusor.h>

#include "common/os/files.h"

namespace lockstep::snapshots {

// A Part is a piece of a shard: a file without a name in /dev/shm. The kernel frees it with its
// last descriptor, so even a worker that is killed leaves nothing behind.
class Part {
 public:
  // Returns an empty part, or ResourceExhausted if `bytes` more would leave too little room.
  static absl::StatusOr<Part> Create(uint64_t bytes);
  explicit Part(Descriptor file) : file_(std::move(file)) {}

  absl::Status Append(std::string_view bytes) const;
  absl::StatusOr<MappedFile> Map() const;
  int fd() const { return file_.get(); }

 private:
  Descriptor file_;
};

// A part is shared once it is whole, and never changes then.
using SharedPart = std::shared_ptr<const Part>;

// Returns whether `name` can name a part, and so a file.
bool IsPartName(std::string_view name);

}  // namespace lockstep::snapshots
