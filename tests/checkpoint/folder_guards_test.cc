// These tests cover what guards a checkpoint folder against a storage that fails or hangs, and
// against a second job.

#include <sys/wait.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>

#include <absl/synchronization/notification.h>
#include <absl/time/clock.h>

#include "checkpoint/claim.h"
#include "checkpoint/storage_watchdog.h"
#include "tests/support/matchers.h"

namespace lockstep::checkpoint {
namespace {

using test::FailsWith;
using test::IsOk;

TEST(Storage, ErrorOfANetworkMount_IsWorthAnotherTry_AndNoSignOfDamage) {
  const auto error = [](int number) {
    return MarkIfTransient(absl::ErrnoToStatus(number, "cannot open x"));
  };
  for (const int number : {EIO, ESTALE, ETIMEDOUT, ENOTCONN, ENODEV}) {
    EXPECT_TRUE(absl::IsUnavailable(error(number))) << error(number);
  }
  EXPECT_TRUE(IsDamage(error(ENOENT)));
  EXPECT_TRUE(absl::IsPermissionDenied(error(EACCES)));
}

TEST(StorageWatchdog, CallThatHangs_IsGivenUp_AndHoldsUpOthersOnlyAtTheLimit) {
  const auto released = std::make_shared<absl::Notification>();
  const auto hang = [released](const Progress&) {
    released->WaitForNotification();
    return absl::OkStatus();
  };
  const auto work = [](const Progress&) { return absl::StatusOr<int>(7); };
  StorageWatchdog watchdog(2);
  EXPECT_THAT(watchdog.Run("writing", absl::Milliseconds(1), hang),
              FailsWith("writing made no progress"));
  EXPECT_EQ(watchdog.Run("reading", absl::ZeroDuration(), work).value(), 7);
  EXPECT_THAT(watchdog.Run("writing", absl::Milliseconds(1), hang), FailsWith("no progress"));
  EXPECT_THAT(watchdog.Run("reading", absl::ZeroDuration(), work), FailsWith("still hang"));
  released->Notify();
  while (!watchdog.Run("reading", absl::ZeroDuration(), work).ok())
    absl::SleepFor(absl::Milliseconds(1));
}

TEST(StorageWatchdog, CallThatAdvances_OutlastsItsTimeout) {
  const auto crawl = [](const Progress& progress) {
    for (const absl::Time end = absl::Now() + absl::Seconds(1.3); absl::Now() < end;) {
      progress(0);
      absl::SleepFor(absl::Milliseconds(5));
    }
    return absl::OkStatus();
  };
  EXPECT_THAT(StorageWatchdog(1).Run("writing", absl::Seconds(1), crawl), IsOk());
}

TEST(Claim, OtherJob_IsKeptOut_UnderAnySpelling_ButNotByAChildProcess) {
  const test::TemporaryFolder folder;
  const std::string dir = folder.path() / "out";
  std::filesystem::create_symlink("out", folder.path() / "link");
  ASSERT_TRUE(ClaimFolder(dir, "first"));
  EXPECT_FALSE(ClaimFolder(folder.path() / "link/../out/", "second"));
  EXPECT_TRUE(ClaimFolder(folder.path() / "link", "first"));
  EXPECT_TRUE(std::filesystem::is_empty(dir));

  const pid_t child = fork();
  if (child == 0) _exit(raise(SIGSTOP));
  waitpid(child, nullptr, WUNTRACED);
  EXPECT_TRUE(ClaimFolder(folder.path() / "other", "first"));
  EXPECT_TRUE(ClaimFolder(dir, "second"));
  kill(child, SIGKILL);
  waitpid(child, nullptr, 0);
}

TEST(RivalWatch, OnlyAnEarlierJobThatStillCommits_IsARival) {
  const test::TemporaryFolder folder;
  const Store store(folder.path());
  const auto save = [&](const std::string& lease, double start_time, double save_time,
                        bool marked = true) {
    const FolderName name{1, 1, lease};
    Manifest manifest{.provenance = {{.start_time = start_time, .save_time = save_time}}};
    CHECK_OK(store.Write(name, manifest, {}));
    if (marked) CHECK_OK(store.Mark(name.ToString()));
  };
  save("with-a-fast-clock.1", 1, 11);
  const RivalWatch watch = RivalWatch::Begin(store).value();
  save("own.1", 9, 11);
  save("later.1", 11, 12);
  save("copied.1", 1, 2);
  save("dropped.1", 1, 11, /*marked=*/false);
  EXPECT_FALSE(watch.Find(store, "own", 10).value());
  save("earlier.1", 1, 11);
  EXPECT_EQ(watch.Find(store, "own", 10).value().value().lease, "earlier.1");
}

}  // namespace
}  // namespace lockstep::checkpoint
