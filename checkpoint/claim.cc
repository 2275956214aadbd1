#include "checkpoint/claim.h"

#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <unistd.h>

#include <atomic>
#include <cerrno>
#include <cstdlib>

#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/time/clock.h>

#include "common/base/hash.h"
#include "common/base/status.h"
#include "common/net/protocol.h"
#include "common/os/files.h"

// A job's trainers share a read lock on one byte of the folder itself, and the job's id selects the
// byte. The kernel drops the lock when they die, it leaves no file behind, and every spelling of
// the path leads to it. For a place in S3, a range of bytes of /tmp is locked instead.
namespace lockstep::checkpoint {
namespace {

constexpr off_t kBytesPerFolder = off_t{1} << 30;
constexpr int kTurnAttempts = 200;
constexpr absl::Duration kTurnDelay = absl::Milliseconds(5);

// The claim belongs to the whole process, and lasts while this descriptor is open.
std::atomic<int> claimed_descriptor = -1;

void ReplaceClaim(int descriptor) {
  if (const int old = claimed_descriptor.exchange(descriptor); old >= 0) close(old);
}

// Returns a number below 2^32.
off_t OffsetFor(std::string_view text) {
  return std::strtoll(Hasher().Add(text).Hex().substr(0, 8).c_str(), nullptr, 16);
}

off_t RangeOfS3(const std::string& dir) {
  std::string place = absl::StrJoin(absl::StrSplit(dir, '/', absl::SkipEmpty()), "/");
  for (const char* variable : {"AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL"}) {
    if (const char* server = std::getenv(variable)) absl::StrAppend(&place, " ", server);
  }
  return (OffsetFor(place) + 1) * kBytesPerFolder;
}

bool IsLocked(int descriptor, off_t begin, off_t end) {
  struct flock lock{
      .l_type = F_WRLCK, .l_whence = SEEK_SET, .l_start = begin, .l_len = end - begin};
  return begin < end && fcntl(descriptor, F_OFD_GETLK, &lock) == 0 && lock.l_type != F_UNLCK;
}

}  // namespace

bool ClaimFolder(const std::string& dir, const std::string& job) {
  // A data loader or another child that outlives its trainer must not keep the lock.
  [[maybe_unused]] static const int registered =
      pthread_atfork(nullptr, nullptr, [] { ReplaceClaim(-1); });
  if (!IsS3(dir)) CreateFolders(dir).IgnoreError();
  const int folder = open(IsS3(dir) ? "/tmp" : dir.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC);
  if (folder < 0) return true;
  const off_t begin = IsS3(dir) ? RangeOfS3(dir) : 0;
  const off_t own = begin + (OffsetFor(job) % kBytesPerFolder);

  // Claimants take turns to look and lock, so that of two at once exactly one wins.
  for (int attempt = 0; attempt < kTurnAttempts; ++attempt) {
    if (flock(folder, LOCK_EX | LOCK_NB) == 0 || errno != EWOULDBLOCK) break;
    absl::SleepFor(kTurnDelay);
  }
  const bool taken =
      IsLocked(folder, begin, own) || IsLocked(folder, own + 1, begin + kBytesPerFolder);
  struct flock lock{.l_type = F_RDLCK, .l_whence = SEEK_SET, .l_start = own, .l_len = 1};
  const bool locked = !taken && fcntl(folder, F_OFD_SETLK, &lock) == 0;
  flock(folder, LOCK_UN);
  if (locked) {
    ReplaceClaim(folder);
  } else {
    close(folder);
  }
  return !taken;
}

absl::StatusOr<RivalWatch> RivalWatch::Begin(const Store& store) {
  ASSIGN_OR_RETURN(const std::vector<FolderName> names, store.Folders());
  RivalWatch watch;
  for (const FolderName& name : names) watch.old_leases_.insert(name.lease);
  return watch;
}

absl::StatusOr<std::optional<FolderName>> RivalWatch::Find(const Store& store,
                                                           const std::string& job,
                                                           double start_time) const {
  ASSIGN_OR_RETURN(const std::vector<FolderName> names, store.Folders());
  for (const FolderName& name : names) {
    if (name.IsOfJob(job) || old_leases_.contains(name.lease)) continue;
    // A writer that its own job has dropped may still write, but never marks.
    ASSIGN_OR_RETURN(const bool marked, IsMarked(store.PathOf(name)));
    if (!marked) continue;
    // A checkpoint from before this job's start has only been copied here.
    const absl::StatusOr<Manifest> manifest = ReadManifest(store.PathOf(name));
    if (manifest.ok() && manifest->provenance && manifest->provenance->start_time < start_time &&
        manifest->provenance->save_time > start_time) {
      return name;
    }
  }
  return std::nullopt;
}

}  // namespace lockstep::checkpoint
