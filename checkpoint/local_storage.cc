#include "checkpoint/local_storage.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include <absl/base/no_destructor.h>

#include "common/base/status.h"
#include "common/os/files.h"

namespace lockstep::checkpoint {
namespace {

namespace fs = std::filesystem;

// A file is read and written back in chunks of this size, so that a slow disk shows progress.
constexpr size_t kChunkBytes = 32U << 20U;
// MADV_POPULATE_READ came with Linux 5.14, and older headers lack it.
constexpr int kPopulateRead = 22;

absl::Status StorageError(std::string_view action, const fs::path& path) {
  return MarkIfTransient(FileError(action, path));
}

absl::Status WriteSynced(const std::string& path, std::span<const std::string_view> pieces,
                         const Progress& progress) {
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file.valid()) return FileError("create", path);
  uint64_t written = 0;
  for (std::string_view piece : pieces) {
    while (!piece.empty()) {
      const size_t size = std::min(piece.size(), kChunkBytes - (written % kChunkBytes));
      // The previous chunk may still be on its way to the disk.
      progress(std::min(written + size, 2 * kChunkBytes));
      const ssize_t count = TEMP_FAILURE_RETRY(write(file.get(), piece.data(), size));
      if (count < 0) return FileError("write", path);
      piece.remove_prefix(count);
      written += count;
      // Each chunk is flushed here, or else fsync would write the whole file without any progress.
      // The kernel reports a write error only once, so fsync would not repeat this call's.
      if (written % kChunkBytes == 0 &&
          sync_file_range(file.get(), 0, 0, SYNC_FILE_RANGE_WAIT_BEFORE | SYNC_FILE_RANGE_WRITE) !=
              0 &&
          errno != ENOSYS && errno != EINVAL && errno != EOPNOTSUPP) {
        return FileError("write", path);
      }
    }
  }
  return fsync(file.get()) == 0 ? absl::OkStatus() : FileError("write", path);
}

class LocalStorage final : public Storage {
 public:
  absl::Status Prepare(const std::string& folder) const override {
    RETURN_IF_ERROR(CreateIfAbsent(folder));
    return access(folder.c_str(), W_OK | X_OK) == 0 ? absl::OkStatus()
                                                    : StorageError("write to", folder);
  }

  absl::Status Write(const std::string& file, std::span<const std::string_view> pieces,
                     const Progress& progress) const override {
    const fs::path folder = fs::path(file).parent_path();
    RETURN_IF_ERROR(CreateIfAbsent(folder));
    RETURN_IF_ERROR(MarkIfTransient(WriteSynced(file, pieces, progress)));
    return MarkIfTransient(SyncFolder(folder));
  }

  absl::StatusOr<Blob> Read(const std::string& file, const Progress& progress) const override {
    absl::StatusOr<MappedFile> mapped = MappedFile::Open(file);
    RETURN_IF_ERROR(MarkIfTransient(mapped.status()));
    const auto owner = std::make_shared<const MappedFile>(*std::move(mapped));
    for (size_t offset = 0; offset < owner->bytes().size(); offset += kChunkBytes) {
      const std::string_view chunk = owner->bytes().substr(offset, kChunkBytes);
      progress(chunk.size());
      // A page that cannot be read is an error here, and would be SIGBUS at its first use.
      if (madvise(const_cast<char*>(chunk.data()), chunk.size(), kPopulateRead) != 0 &&
          errno == EFAULT) {
        errno = EIO;
        return StorageError("read", file);
      }
    }
    return Blob{owner->bytes(), owner};
  }

  absl::StatusOr<bool> Exists(const std::string& file) const override {
    if (access(file.c_str(), F_OK) == 0) return true;
    if (errno == ENOENT || errno == ENOTDIR) return false;
    return StorageError("look for", file);
  }

  absl::StatusOr<std::vector<std::string>> Folders(const std::string& folder) const override {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      // An entry must not be left out for a transient error, as it might be the newest checkpoint.
      std::error_code unknown;
      if (entry->is_directory(unknown)) names.push_back(entry->path().filename());
      const absl::Status status = MarkIfTransient(
          absl::ErrnoToStatus(unknown.value(), "cannot look at " + entry->path().string()));
      if (absl::IsUnavailable(status)) return status;
    }
    if (error && error != std::errc::no_such_file_or_directory) {
      return MarkIfTransient(absl::ErrnoToStatus(error.value(), "cannot list " + folder));
    }
    return names;
  }

  absl::Status Remove(const std::string& file) const override {
    return unlink(file.c_str()) == 0 || errno == ENOENT ? absl::OkStatus()
                                                        : StorageError("remove", file);
  }

  absl::Status RemoveFolder(const std::string& folder) const override {
    std::error_code error;
    fs::remove_all(folder, error);
    return MarkIfTransient(absl::ErrnoToStatus(error.value(), "cannot remove " + folder));
  }

 private:
  absl::Status CreateIfAbsent(const std::string& folder) const {
    ASSIGN_OR_RETURN(const bool exists, Exists(Within(folder, ".")));
    return exists ? absl::OkStatus() : MarkIfTransient(CreateFolders(folder));
  }
};

}  // namespace

const Storage& GetLocalStorage() {
  static const absl::NoDestructor<LocalStorage> storage;
  return *storage;
}

}  // namespace lockstep::checkpoint
