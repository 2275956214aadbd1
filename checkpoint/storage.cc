#include "checkpoint/storage.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <cerrno>

#include <absl/base/no_destructor.h>

#include "common/files.h"
#include "common/protocol.h"
#include "common/status.h"

namespace lockstep::checkpoint {
namespace {

namespace fs = std::filesystem;

class LocalStorage final : public Storage {
 public:
  absl::Status Prepare(const std::string& folder) const override {
    RETURN_IF_ERROR(CreateFolders(folder));
    return access(folder.c_str(), W_OK | X_OK) == 0 ? absl::OkStatus()
                                                    : FileError("write to", folder);
  }

  absl::Status Write(const std::string& file,
                     std::span<const std::string_view> pieces) const override {
    const fs::path folder = fs::path(file).parent_path();
    RETURN_IF_ERROR(CreateFolders(folder));
    RETURN_IF_ERROR(WriteFile(file, [&](ByteSink sink) {
      for (const std::string_view piece : pieces) RETURN_IF_ERROR(sink(piece));
      return absl::OkStatus();
    }));
    return SyncFolder(folder);
  }

  absl::StatusOr<Blob> Read(const std::string& file) const override {
    ASSIGN_OR_RETURN(MappedFile mapped, MappedFile::Open(file));
    const auto owner = std::make_shared<const MappedFile>(std::move(mapped));
    return Blob{owner->bytes(), owner};
  }

  absl::StatusOr<bool> Exists(const std::string& file) const override {
    if (access(file.c_str(), F_OK) == 0) return true;
    if (errno == ENOENT || errno == ENOTDIR) return false;
    return FileError("look for", file);
  }

  absl::StatusOr<std::vector<std::string>> Folders(const std::string& folder) const override {
    std::vector<std::string> names;
    std::error_code error;
    for (fs::directory_iterator entry(folder, error), end; !error && entry != end;
         entry.increment(error)) {
      if (std::error_code ignored; entry->is_directory(ignored))
        names.push_back(entry->path().filename());
    }
    if (error && error != std::errc::no_such_file_or_directory) {
      return absl::ErrnoToStatus(error.value(), "cannot list " + folder);
    }
    return names;
  }

  absl::Status Remove(const std::string& file) const override {
    return unlink(file.c_str()) == 0 || errno == ENOENT ? absl::OkStatus()
                                                        : FileError("remove", file);
  }

  absl::Status RemoveFolder(const std::string& folder) const override {
    std::error_code error;
    fs::remove_all(folder, error);
    return absl::ErrnoToStatus(error.value(), "cannot remove " + folder);
  }
};

absl::StatusOr<const Storage*> LoadS3() {
  // However Lockstep is installed, the library lies beside the one with the messages.
  fs::path path;
  dl_iterate_phdr(
      [](dl_phdr_info* library, size_t /*size*/, void* found) {
        const fs::path name = library->dlpi_name;
        if (name.filename() != "liblockstep_proto.so") return 0;
        *static_cast<fs::path*>(found) = name.parent_path() / "liblockstep_s3.so";
        return 1;
      },
      &path);
  if (access(path.c_str(), F_OK) != 0) {
    return absl::FailedPreconditionError(
        "this Lockstep was built without the AWS SDK, so it cannot use s3://");
  }
  void* library = dlopen(path.c_str(), RTLD_NOW | RTLD_LOCAL);
  void* open = library == nullptr ? nullptr : dlsym(library, "LockstepOpenS3");
  if (open == nullptr)
    return absl::FailedPreconditionError(absl::StrCat("cannot use s3://: ", dlerror()));
  return reinterpret_cast<decltype(&LockstepOpenS3)>(open)();
}

}  // namespace

absl::StatusOr<const Storage*> StorageOf(std::string_view location) {
  if (IsS3(location)) {
    static const absl::NoDestructor s3(LoadS3());
    return *s3;
  }
  static const absl::NoDestructor<LocalStorage> local;
  return local.get();
}

}  // namespace lockstep::checkpoint
