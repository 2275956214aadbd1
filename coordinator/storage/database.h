#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include <absl/status/statusor.h>

#include "common/base/ids.h"
#include "coordinator/core/job/job_changes.h"

namespace lockstep::coordinator {

// Of each job, a database keeps this much of the newest events, of older events that are neither
// steps nor metrics, and of the newest output.
inline constexpr int64_t kEventBytesKept = 16 << 20;
inline constexpr int64_t kMilestoneBytesKept = 8 << 20;
inline constexpr int64_t kLogBytesKept = 32 << 20;

// A Database stores the coordinator's jobs with their events, output and code. Only one coordinator
// can have it open. sqlite_database.h has the implementation. The EventLoop owns the database. It
// is not thread-safe.
class Database {
 public:
  struct StoredJob {
    JobRecord record;
    ProgressRecord progress;
  };

  // A JobLine is a line of a job's output. The line gets its `seq` when it is stored.
  struct JobLine {
    JobId job;
    v1::LogLine line;
    // These name the sender and its OutputLine.seq, so that a line sent twice is stored once.
    WorkerId worker;
    int64_t worker_seq = 0;
  };

  virtual ~Database() = default;

  // Returns the jobs oldest first.
  virtual absl::StatusOr<std::vector<StoredJob>> LoadJobs() = 0;
  // Returns the secret that was made with the database. Trainers' tokens are derived from it.
  virtual const std::string& secret() const = 0;

  // Stores `changes` and `lines`, and deletes the `forgotten` jobs, in one transaction. If any
  // record has changed, the transaction is on the disk when this returns. ResourceExhausted means
  // that the disk is full.
  virtual absl::Status Commit(std::span<const JobChanges> changes, std::span<const JobLine> lines,
                              std::span<const JobId> forgotten) = 0;
  // Tries a write, to learn whether a full disk has room again.
  virtual absl::Status Probe() = 0;
  // Fails if the disk is nearly full. The rest is kept for the jobs that are there already.
  virtual absl::Status CheckRoom() const = 0;
  // Returns the database's size, without the space that is free to be used again.
  virtual absl::StatusOr<int64_t> BytesUsed() = 0;

  virtual absl::StatusOr<Chart> ReadChart(const JobId& job) = 0;
  // These two return one page of about 256 KiB at most, beginning after the `seq` in `since`. With
  // a negative `since`, ReadLogs() begins so many lines before the end.
  virtual absl::StatusOr<std::vector<v1::Event>> ReadEvents(const JobId& job, int64_t since) = 0;
  virtual absl::StatusOr<std::vector<v1::LogLine>> ReadLogs(const JobId& job, int64_t since) = 0;
  // Returns NotFound unless the job has code and has yet to end.
  virtual absl::StatusOr<v1::Code> ReadCode(const JobId& job) = 0;
};

}  // namespace lockstep::coordinator
