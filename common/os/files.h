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

// File access that returns a status naming the path, where the standard library would throw or
// say nothing.
namespace lockstep {

// Owns a file descriptor.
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

// A regular file, mapped read-only. Processes that map one file share its memory.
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

  // Stays valid when the object is moved.
  std::string_view bytes() const { return bytes_; }

 private:
  std::string_view bytes_;
};

// The limit for a file of settings, such as tokens, certificates or ignore rules.
inline constexpr size_t kMaxSettingsBytes = 16U << 20U;

// Reads to the end, so it also works on pipes and under /proc. OutOfRange means that there is more
// than `limit`, which is a whole number of MiB.
absl::StatusOr<std::string> ReadFile(const std::filesystem::path& path, size_t limit = SIZE_MAX);

// Appends bytes to the file being written.
using ByteSink = absl::FunctionRef<absl::Status(std::string_view)>;

// Creates or truncates `path`, lets `write` fill it, and syncs it. Its folder is not synced.
absl::Status WriteFile(const std::filesystem::path& path,
                       absl::FunctionRef<absl::Status(ByteSink)> write);
absl::Status WriteFile(const std::filesystem::path& path, std::string_view bytes);

// Replaces `path` in one step by a file that only this user can read, and syncs that.
absl::Status WritePrivateFile(const std::filesystem::path& path, std::string_view bytes);

// Creates `path` and its missing parents, durably.
absl::Status CreateFolders(const std::filesystem::path& path);

// Makes the creation, renaming or removal of a folder's entries durable.
absl::Status SyncFolder(const std::filesystem::path& path);

// Whether `name` can only mean something within the folder that it is appended to: it is relative,
// and no part of it is empty, "." or "..".
bool IsInnerPath(std::string_view name);

// $TMPDIR, or /tmp.
std::filesystem::path TemporaryRoot();
// A new folder there that only this user can enter.
absl::StatusOr<std::filesystem::path> MakeTemporaryFolder(std::string_view prefix);

// The error for a system call that just failed: "cannot `action` `path`: `errno`'s text".
absl::Status FileError(std::string_view action, const std::filesystem::path& path);

}  // namespace lockstep
