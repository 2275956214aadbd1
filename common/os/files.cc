#include "common/os/files.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstdlib>

#include <absl/algorithm/container.h>
#include <absl/strings/match.h>
#include <absl/strings/str_split.h>

#include "common/base/status.h"

namespace lockstep {

namespace fs = std::filesystem;

absl::StatusOr<std::filesystem::path> MakeTemporaryFolder(std::string_view prefix) {
  std::string path = TemporaryRoot() / absl::StrCat(prefix, "XXXXXX");
  if (mkdtemp(path.data()) == nullptr) return FileError("create the folder", path);
  return path;
}

absl::Status FileError(std::string_view action, const fs::path& path) {
  const int error = errno;
  return absl::ErrnoToStatus(error, absl::StrCat("cannot ", action, " ", path.string()));
}

bool IsInnerPath(std::string_view name) {
  return absl::c_none_of(absl::StrSplit(name, '/'), [](std::string_view part) {
    return part.empty() || part == "." || part == ".." || absl::StrContains(part, '\0');
  });
}

fs::path TemporaryRoot() {
  const char* folder = std::getenv("TMPDIR");
  std::error_code ignored;
  return fs::absolute(folder == nullptr || *folder == '\0' ? "/tmp" : folder, ignored);
}

Descriptor::~Descriptor() {
  if (valid()) close(fd_);
}

absl::StatusOr<MappedFile> MappedFile::Open(const fs::path& path) {
  // Without O_NONBLOCK, opening a named pipe would wait for a writer.
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC | O_NONBLOCK));
  struct stat info{};
  if (!file.valid() || fstat(file.get(), &info) != 0) return FileError("open", path);
  if (!S_ISREG(info.st_mode)) return BadInput(path.string(), " is not a regular file");
  MappedFile mapped;
  if (info.st_size == 0) return mapped;
  void* data = mmap(nullptr, info.st_size, PROT_READ, MAP_PRIVATE, file.get(), 0);
  if (data == MAP_FAILED) return FileError("map", path);
  mapped.bytes_ = {static_cast<const char*>(data), static_cast<size_t>(info.st_size)};
  return mapped;
}

MappedFile::~MappedFile() {
  if (!bytes_.empty()) munmap(const_cast<char*>(bytes_.data()), bytes_.size());
}

absl::StatusOr<std::string> ReadFile(const fs::path& path, size_t limit) {
  const Descriptor file(open(path.c_str(), O_RDONLY | O_CLOEXEC));
  if (!file.valid()) return FileError("open", path);
  std::string contents;
  std::array<char, 16384> block{};
  while (true) {
    const ssize_t count = TEMP_FAILURE_RETRY(read(file.get(), block.data(), block.size()));
    if (count < 0) return FileError("read", path);
    if (count == 0) return contents;
    contents.append(block.data(), count);
    if (contents.size() > limit) {
      return absl::OutOfRangeError(absl::StrCat(path.string(), " has more than ", limit >> 20U,
                                                " MiB, which is the limit for such a file"));
    }
  }
}

absl::Status WriteFile(const fs::path& path, absl::FunctionRef<absl::Status(ByteSink)> write) {
  const Descriptor file(open(path.c_str(), O_WRONLY | O_CREAT | O_TRUNC | O_CLOEXEC, 0666));
  if (!file.valid()) return FileError("create", path);
  RETURN_IF_ERROR(write([&](std::string_view bytes) {
    while (!bytes.empty()) {
      const ssize_t count = TEMP_FAILURE_RETRY(::write(file.get(), bytes.data(), bytes.size()));
      if (count < 0) return FileError("write", path);
      bytes.remove_prefix(count);
    }
    return absl::OkStatus();
  }));
  return fsync(file.get()) == 0 ? absl::OkStatus() : FileError("write", path);
}

absl::Status WriteFile(const fs::path& path, std::string_view bytes) {
  return WriteFile(path, [&](ByteSink sink) { return sink(bytes); });
}

absl::Status WritePrivateFile(const fs::path& path, std::string_view bytes) {
  std::string partial = path.string() + ".XXXXXX";
  if (!Descriptor(mkostemp(partial.data(), O_CLOEXEC)).valid()) return FileError("create", path);
  absl::Status status = WriteFile(partial, bytes);
  if (status.ok() && rename(partial.c_str(), path.c_str()) != 0) status = FileError("create", path);
  if (status.ok()) return SyncFolder(("." / path).parent_path());
  unlink(partial.c_str());
  return status;
}

absl::Status CreateFolders(const fs::path& path) {
  fs::path folder = path.is_absolute() ? "/" : ".";
  for (const fs::path& part : path.relative_path()) {
    const fs::path parent = folder;
    folder /= part;
    std::error_code ignored;
    if (fs::is_directory(folder, ignored)) continue;
    if (mkdir(folder.c_str(), 0777) != 0) {
      const absl::Status error = FileError("create the folder", folder);
      // Another process may have created the folder meanwhile.
      if (!fs::is_directory(folder, ignored)) return error;
    }
    RETURN_IF_ERROR(SyncFolder(parent));
  }
  return absl::OkStatus();
}

absl::Status SyncFolder(const fs::path& path) {
  const Descriptor folder(open(path.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  // Some network file systems have nothing to sync for a folder, and answer EINVAL.
  if (!folder.valid() || (fsync(folder.get()) != 0 && errno != EINVAL)) {
    return FileError("sync", path);
  }
  return absl::OkStatus();
}

}  // namespace lockstep
