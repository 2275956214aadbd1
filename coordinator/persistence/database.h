#pragma once

#include <cstdint>
#include <filesystem>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/files.h"
#include "coordinator/decisions/job.h"
#include "coordinator/persistence/sqlite.h"

namespace lockstep::coordinator {

// Raise it with any change to the tables, and migrate from every earlier version in Open().
inline constexpr int kDatabaseVersion = 2;

// The coordinator's jobs, events, logs and code, in STATE_DIR/lockstep.db. Not thread-safe.
class Database {
 public:
  struct StoredJob {
    JobRecord record;
    ProgressRecord progress;
  };

  // A line of output. Its `seq` is given when it is stored.
  struct JobLine {
    std::string job;
    v1::LogLine line;
  };

  // Creates the folder and the tables if need be. Fails if another process has the folder open.
  static absl::StatusOr<Database> Open(const std::filesystem::path& state_dir);

  // Oldest first.
  absl::StatusOr<std::vector<StoredJob>> LoadJobs();

  // Stores all of it or nothing.
  absl::Status Commit(std::span<const JobChanges> changes, std::span<const JobLine> lines);

  // One page each, of at most about a megabyte.
  absl::StatusOr<std::vector<v1::Event>> ReadEvents(const std::string& job, int64_t since);
  absl::StatusOr<std::vector<v1::LogLine>> ReadLogs(const std::string& job, int64_t since);
  // NotFound unless the job has code and has yet to end.
  absl::StatusOr<v1::Code> ReadCode(const std::string& job);

 private:
  Database(Descriptor lock, Sqlite sqlite) : lock_(std::move(lock)), sqlite_(std::move(sqlite)) {}

  absl::Status Store(const JobChanges& changes);
  absl::Status Store(const JobLine& entry);

  Descriptor lock_;
  Sqlite sqlite_;
};

}  // namespace lockstep::coordinator
