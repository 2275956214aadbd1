#include "worker/snapshots/part.h"

#include <fcntl.h>
#include <sys/stat.h>
#include <sys/statvfs.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>

namespace lockstep::snapshots {
namespace {

constexpr char kSharedMemory[] = "/dev/shm";
// A DataLoader's processes crash when /dev/shm is full, so one part in this many stays free.
constexpr uint64_t kHeadroom = 4;
constexpr size_t kLongestPartName = 100;

}  // namespace

absl::StatusOr<Part> Part::Create(uint64_t bytes, Descriptor spare) {
  Descriptor file = spare.valid()
                        ? std::move(spare)
                        : Descriptor(open(kSharedMemory, O_TMPFILE | O_RDWR | O_CLOEXEC, 0600));
  struct statvfs space{};
  struct stat old{};
  if (!file.valid() || fstatvfs(file.get(), &space) != 0 || fstat(file.get(), &old) != 0 ||
      ftruncate(file.get(), static_cast<off_t>(bytes)) != 0) {
    return FileError("create a file in", kSharedMemory);
  }
  bytes -= std::min<uint64_t>(bytes, old.st_size);
  // A tmpfs without a limit reports no blocks.
  if (bytes > 0 && space.f_blocks > 0 &&
      (bytes / space.f_frsize) + (space.f_blocks / kHeadroom) > space.f_bavail) {
    return absl::ResourceExhaustedError(
        absl::StrCat(kSharedMemory, " has too little room; make it larger"));
  }
  return Part(std::move(file));
}

absl::Status Part::Append(std::string_view bytes) const {
  while (!bytes.empty()) {
    const ssize_t count = TEMP_FAILURE_RETRY(write(fd(), bytes.data(), bytes.size()));
    if (count < 0) return FileError("write to", kSharedMemory);
    bytes.remove_prefix(count);
  }
  return absl::OkStatus();
}

std::string Part::path() const { return absl::StrCat("/proc/self/fd/", fd()); }

absl::StatusOr<MappedFile> Part::Map() const { return MappedFile::Open(path()); }

bool IsPartName(std::string_view name) {
  return !name.empty() && name.size() <= kLongestPartName &&
         std::ranges::all_of(name, [](char c) { return absl::ascii_isalnum(c) || c == '-'; });
}

}  // namespace lockstep::snapshots
