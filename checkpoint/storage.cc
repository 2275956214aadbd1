#include "checkpoint/storage.h"

#include <dlfcn.h>
#include <link.h>
#include <unistd.h>

#include <cerrno>
#include <filesystem>

#include <absl/base/no_destructor.h>
#include <absl/strings/str_cat.h>

#include "checkpoint/local_storage.h"
#include "common/net/protocol.h"

namespace lockstep::checkpoint {
namespace {

namespace fs = std::filesystem;

absl::StatusOr<const Storage*> LoadS3() {
  // However Lockstep is installed, liblockstep_s3.so lies beside liblockstep_proto.so.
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

absl::Status MarkIfTransient(absl::Status error) {
  if (error.ok()) return error;
  // A status keeps the errno only in its text, and its code would take some of these errors for a
  // missing file.
  for (const int number : {EIO, ESTALE, ETIMEDOUT, ENOTCONN, EREMOTEIO, ENODEV, ENXIO, ENFILE}) {
    if (error.message().ends_with(absl::ErrnoToStatus(number, "").message())) {
      return absl::UnavailableError(error.message());
    }
  }
  return error;
}

absl::StatusOr<const Storage*> StorageOf(std::string_view location) {
  if (IsS3(location)) {
    static const absl::NoDestructor s3(LoadS3());
    return *s3;
  }
  return &GetLocalStorage();
}

}  // namespace lockstep::checkpoint
