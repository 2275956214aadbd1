#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/os/files.h"
#include "coordinator/core/job/job.h"
#include "coordinator/storage/sqlite.h"

namespace lockstep::coordinator {

// Raise it with any change to the tables, and migrate from every earlier version in Open().
inline constexpr int kDatabaseVersion = 4;

// What is kept of each job: its newest events, older ones that are neither steps nor metrics, and
// its newest output.
inline constexpr int64_t kEventBytesKept = 16 << 20;
inline constexpr int64_t kMilestoneBytesKept = 8 << 20;
inline constexpr int64_t kLogBytesKept = 32 << 20;

// The coordinator's jobs, events, logs and code, in STATE_DIR/lockstep.db. Not thread-safe.
class Database {
 public:
  struct StoredJob {
    JobRecord record;
    ProgressRecord progress;
  };

  // A line of output. Its `seq` is given when it is stored.
  struct JobLine {
    JobId job;
    v1::LogLine line;
    // Who sent it, and its OutputLine.seq. A line that a worker sends again is stored once.
    WorkerId worker;
    int64_t worker_seq = 0;
  };

  // Creates the folder and the tables if need be. Fails if another process has the folder open.
  static absl::StatusOr<Database> Open(const std::filesystem::path& state_dir);

  // Oldest first.
  absl::StatusOr<std::vector<StoredJob>> LoadJobs();

  // Made with the database. Trainers' tokens are derived from it.
  const std::string& secret() const { return secret_; }

  // Stores all of it or nothing, and removes the jobs that are `forgotten`. ResourceExhausted means
  // that the disk took no more.
  absl::Status Commit(std::span<const JobChanges> changes, std::span<const JobLine> lines,
                      std::span<const JobId> forgotten = {});
  // Whether the disk takes a write again.
  absl::Status Probe();
  // An error if the disk is nearly full. What is left is for the jobs that are there.
  absl::Status CheckRoom() const;
  // Without the pages that are free to be used again.
  absl::StatusOr<int64_t> BytesUsed();

  absl::StatusOr<Chart> ReadChart(const JobId& job);
  // One page each, of at most about 256 KiB. A negative `since` reads so many of the newest lines.
  absl::StatusOr<std::vector<v1::Event>> ReadEvents(const JobId& job, int64_t since);
  absl::StatusOr<std::vector<v1::LogLine>> ReadLogs(const JobId& job, int64_t since);
  // NotFound unless the job has code and has yet to end.
  absl::StatusOr<v1::Code> ReadCode(const JobId& job);

 private:
  Database(std::filesystem::path folder, Descriptor lock, Sqlite sqlite)
      : folder_(std::move(folder)), lock_(std::move(lock)), sqlite_(std::move(sqlite)) {}

  absl::Status ReadSecret();
  absl::Status Transact(bool synced, absl::FunctionRef<absl::Status()> write);
  absl::Status Store(const JobChanges& changes);
  absl::Status StoreEvents(const JobId& job, std::span<const v1::Event> events);
  absl::Status Store(std::span<const JobLine> lines);
  absl::Status Forget(const JobId& job);

  std::filesystem::path folder_;
  Descriptor lock_;
  Sqlite sqlite_;
  std::string secret_;
};

}  // namespace lockstep::coordinator
