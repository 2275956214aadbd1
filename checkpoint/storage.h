#pragma once

#include <cstdint>
#include <functional>
#include <memory>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include <absl/status/statusor.h>

namespace lockstep::checkpoint {

// A file's contents.
struct Blob {
  std::string_view bytes;
  std::shared_ptr<const void> owner;
};

// A long call tells this that it advances, and how many bytes may have to move before it does so
// again. It may be called from several threads.
using Progress = std::function<void(uint64_t next_bytes)>;
inline void IgnoreProgress(uint64_t /*next_bytes*/) {}

// Files and folders, named by a path or by "s3://BUCKET/KEY". What a call has done is durable when
// it returns. Errors name the place. Unavailable means that the storage could not be reached, and
// says nothing about what it holds. Unauthenticated means that no credentials were found for it.
// Thread-safe.
class Storage {
 public:
  virtual ~Storage() = default;

  // Fails if files could not be written into `folder`.
  virtual absl::Status Prepare(const std::string& folder) const = 0;
  // Creates or replaces `file`, and the folders above it.
  virtual absl::Status Write(const std::string& file, std::span<const std::string_view> pieces,
                             const Progress& progress = IgnoreProgress) const = 0;
  // NotFound if there is none.
  virtual absl::StatusOr<Blob> Read(const std::string& file,
                                    const Progress& progress = IgnoreProgress) const = 0;
  virtual absl::StatusOr<bool> Exists(const std::string& file) const = 0;
  // The names of the folders in `folder`, also of those whose first file was never finished. A
  // folder that does not exist has none.
  virtual absl::StatusOr<std::vector<std::string>> Folders(const std::string& folder) const = 0;
  // Neither minds if there is nothing to remove.
  virtual absl::Status Remove(const std::string& file) const = 0;
  virtual absl::Status RemoveFolder(const std::string& folder) const = 0;
};

// The storage that holds `location`. It lives as long as the process.
absl::StatusOr<const Storage*> StorageOf(std::string_view location);

// Makes an error of a system call Unavailable if it may pass, as those of a network file system do.
absl::Status MarkIfTransient(absl::Status error);

// `name` within `folder`.
inline std::string Within(std::string_view folder, std::string_view name) {
  return std::string(folder).append(folder.ends_with('/') ? "" : "/").append(name);
}

}  // namespace lockstep::checkpoint

// All that liblockstep_s3.so exports. That is loaded on first use, since the AWS SDK and its HTTP
// client would lengthen the start of every program.
extern "C" [[gnu::visibility("default")]] const lockstep::checkpoint::Storage* LockstepOpenS3();
