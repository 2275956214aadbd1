#pragma once

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <string>
#include <string_view>
#include <utility>

#include <absl/functional/function_ref.h>
#include <absl/status/status.h>
#include <absl/status/statusor.h>

// These functions access files, and return a status that names the path where the standard library
// would throw or say nothing.
namespace lockstep {

// Owns a file descriptor, and closes it on destruction.
class Descriptor {
 public:
  Descriptor() = default;
  explicit Descriptor(int fd) : fd_(fd) {}
  Descriptor(Descriptor&& other) noexcept : fd_(std::exchange(other.fd_, -1)) {}
  Descriptor& operator=(Descriptor&& other) noexcept {
    std::swap(fd_, other.fd_);
    return *this;
  }
  ~Descriptor();

  int get() const { return fd_; }
  bool valid() const { return fd_ >= 0; }

 private:
  int fd_ = -1;
};

// Owns a read-only mapping of a regular file. Processes that map one file share its memory, and any
// number of threads may read it.
class MappedFile {
 public:
  static absl::StatusOr<MappedFile> Open(const std::filesystem::path& path);

  MappedFile() = default;
  MappedFile(MappedFile&& other) noexcept : bytes_(std::exchange(other.bytes_, {})) {}
  MappedFile& operator=(MappedFile&& other) noexcept {
    std::swap(bytes_, other.bytes_);
    return *this;
  }
  ~MappedFile();

  // Returns the contents. The view stays valid when the MappedFile is moved.
  std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

// This limits the size of a file of settings, such as tokens, certificates or ignore rules.
inline constexpr size_t kMaxSettingsBytes = 16U << 20U;

// Reads until the end of the file, so it also works on pipes and under /proc. Returns OutOfRange if
// the file has more than `limit` bytes, which must be a whole number of MiB.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t limit = SIZE_MAX);

// Appends bytes to the file being written.
using ByteSink = absl::FunctionRef<absl::Status(std::string_view)>;

// Creates or truncates `path`, lets `write` fill it, and syncs it. Its folder is not synced.
absl::Status WriteFile(const std::filesystem::path& path,
                       absl::FunctionRef<absl::Status(ByteSink)> write);
absl::Status WriteFile(const std::filesystem::path& path, std::string_view bytes);

// Replaces `path`, atomically and durably, by a file that only this user can read.
absl::Status WritePrivateFile(const std::filesystem::path& path, std::string_view bytes);

// Creates `path` and its missing parents, durably.
absl::Status CreateFolders(const std::filesystem::path& path);

// Makes the creation, renaming or removal of a folder's entries durable.
absl::Status SyncFolder(const std::filesystem::path& path);

// Returns whether `name` stays within any folder that it is appended to: it is relative, and no
// part of it is empty, "." or "..".
bool IsInnerPath(std::string_view name);

// Returns $TMPDIR, or else /tmp.
std::filesystem::path TemporaryRoot();
// Creates a folder in TemporaryRoot() that only this user can enter. The caller removes it.
absl::StatusOr<std::filesystem::path> MakeTemporaryFolder(std::string_view prefix);

// Returns the error of the system call that just failed: "cannot `action` `path`: `errno`'s text".
absl::Status FileError(std::string_view action, const std::filesystem::path& path);

}  // namespace lockstep
