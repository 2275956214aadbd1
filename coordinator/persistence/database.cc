#include "coordinator/persistence/database.h"

#include <fcntl.h>
#include <sys/file.h>

#include <algorithm>
#include <array>
#include <cerrno>

#include "common/status.h"

namespace lockstep::coordinator {
namespace {

constexpr int64_t kLogLinesKept = 100'000;
constexpr size_t kPageBytes = 1U << 20U;

// What each version adds to the one before. The blobs are serialized messages: JobRecord,
// ProgressRecord, v1.Event, v1.LogLine and v1.Code.
constexpr std::array<std::string_view, kDatabaseVersion> kMigrations{R"sql(
  CREATE TABLE jobs (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, record BLOB NOT NULL);
  CREATE TABLE progress (job TEXT PRIMARY KEY, progress BLOB NOT NULL) WITHOUT ROWID;
  CREATE TABLE events (job TEXT, seq INTEGER, message BLOB NOT NULL, PRIMARY KEY (job, seq)) WITHOUT ROWID;
  CREATE TABLE logs (job TEXT, seq INTEGER, message BLOB NOT NULL, PRIMARY KEY (job, seq));
  )sql",
                                                                     R"sql(
  CREATE TABLE code (job TEXT PRIMARY KEY, message BLOB NOT NULL);
  )sql"};

absl::StatusOr<Descriptor> LockFolder(const std::filesystem::path& folder) {
  RETURN_IF_ERROR(CreateFolders(folder));
  Descriptor lock(open(folder.c_str(), O_RDONLY | O_DIRECTORY | O_CLOEXEC));
  if (lock.valid() && flock(lock.get(), LOCK_EX | LOCK_NB) == 0) return lock;
  if (errno != EWOULDBLOCK) return FileError("lock", folder);
  return absl::FailedPreconditionError(absl::StrCat(
      "another coordinator is using ", folder.string(), "; stop it, or give another --state-dir"));
}

template <typename Message>
absl::StatusOr<std::vector<Message>> ReadPage(Sqlite& sqlite, const std::string& query,
                                              const std::string& job, int64_t since) {
  std::vector<Message> page;
  size_t bytes = 0;
  bool whole = true;
  RETURN_IF_ERROR(sqlite.Run(query, {job, since}, [&](const Sqlite::Row& row) {
    whole = page.emplace_back().ParseFromString(row.Bytes(1));
    page.back().set_seq(row.Integer(0));
    bytes += row.Bytes(1).size();
    return whole && bytes < kPageBytes;
  }));
  if (!whole) return absl::DataLossError(absl::StrCat("the history of job ", job, " is damaged"));
  return page;
}

}  // namespace

absl::StatusOr<Database> Database::Open(const std::filesystem::path& state_dir) {
  ASSIGN_OR_RETURN(Descriptor lock, LockFolder(state_dir));
  const std::filesystem::path path = state_dir / "lockstep.db";
  ASSIGN_OR_RETURN(Sqlite sqlite, Sqlite::Open(path));
  int64_t version = 0;
  RETURN_IF_ERROR(sqlite.Run("PRAGMA user_version", {}, [&](const Sqlite::Row& row) {
    version = row.Integer(0);
    return true;
  }));
  if (version < 0 || version > kDatabaseVersion) {
    return absl::FailedPreconditionError(absl::StrCat(path.string(), " has format version ",
                                                      version, ", but this Lockstep reads up to ",
                                                      kDatabaseVersion, "; upgrade Lockstep"));
  }
  RETURN_IF_ERROR(sqlite.Script("PRAGMA journal_mode = WAL"));
  for (; version < kDatabaseVersion; ++version) {
    RETURN_IF_ERROR(sqlite.Script(absl::StrCat("BEGIN;", kMigrations.at(version),
                                               "PRAGMA user_version = ", version + 1, "; COMMIT")));
  }
  return Database(std::move(lock), std::move(sqlite));
}

absl::StatusOr<std::vector<Database::StoredJob>> Database::LoadJobs() {
  std::vector<StoredJob> jobs;
  absl::Status damage;
  RETURN_IF_ERROR(sqlite_.Run(
      "SELECT id, record, progress FROM jobs JOIN progress ON job = id ORDER BY number", {},
      [&](const Sqlite::Row& row) {
        StoredJob& job = jobs.emplace_back();
        if (!job.record.ParseFromString(row.Bytes(1)) ||
            !job.progress.ParseFromString(row.Bytes(2))) {
          damage =
              absl::DataLossError(absl::StrCat("the record of job ", row.Bytes(0), " is damaged"));
        }
        return damage.ok();
      }));
  RETURN_IF_ERROR(damage);
  return jobs;
}

absl::Status Database::Commit(std::span<const JobChanges> changes, std::span<const JobLine> lines) {
  if (changes.empty() && lines.empty()) return absl::OkStatus();
  // Progress and logs come many times a second, and are not worth a sync each.
  const bool decided =
      std::ranges::any_of(changes, [](const JobChanges& job) { return job.record.has_value(); });
  RETURN_IF_ERROR(sqlite_.Script(
      absl::StrCat("PRAGMA synchronous = ", decided ? "FULL" : "NORMAL", "; BEGIN")));
  const absl::Status status = [&] {
    for (const JobChanges& job : changes) RETURN_IF_ERROR(Store(job));
    for (const JobLine& line : lines) RETURN_IF_ERROR(Store(line));
    return sqlite_.Script("COMMIT");
  }();
  if (!status.ok()) sqlite_.Script("ROLLBACK").IgnoreError();
  return status;
}

absl::Status Database::Store(const JobChanges& changes) {
  if (changes.record) {
    RETURN_IF_ERROR(sqlite_.Run(
        "INSERT INTO jobs (id, record) VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET record = ?2",
        {changes.job, Sqlite::Blob{changes.record->SerializeAsString()}}));
  }
  if (changes.record && changes.record->has_outcome()) {
    RETURN_IF_ERROR(sqlite_.Run("DELETE FROM code WHERE job = ?", {changes.job}));
  } else if (!changes.code.empty()) {
    RETURN_IF_ERROR(
        sqlite_.Run("INSERT INTO code VALUES (?, ?)", {changes.job, Sqlite::Blob{changes.code}}));
  }
  for (const v1::Event& event : changes.events) {
    RETURN_IF_ERROR(
        sqlite_.Run("INSERT INTO events VALUES (?, ?, ?)",
                    {changes.job, event.seq(), Sqlite::Blob{event.SerializeAsString()}}));
  }
  return sqlite_.Run("REPLACE INTO progress VALUES (?, ?)",
                     {changes.job, Sqlite::Blob{changes.progress.SerializeAsString()}});
}

absl::Status Database::Store(const JobLine& entry) {
  RETURN_IF_ERROR(sqlite_.Run(
      "INSERT INTO logs VALUES (?1, 1 + ifnull((SELECT max(seq) FROM logs WHERE job = ?1), 0), ?2)",
      {entry.job, Sqlite::Blob{entry.line.SerializeAsString()}}));
  return sqlite_.Run(
      "DELETE FROM logs WHERE job = ?1 AND seq <= (SELECT max(seq) FROM logs WHERE job = ?1) - ?2",
      {entry.job, kLogLinesKept});
}

absl::StatusOr<std::vector<v1::Event>> Database::ReadEvents(const std::string& job, int64_t since) {
  return ReadPage<v1::Event>(
      sqlite_, "SELECT seq, message FROM events WHERE job = ? AND seq > ? ORDER BY seq", job,
      since);
}

absl::StatusOr<std::vector<v1::LogLine>> Database::ReadLogs(const std::string& job, int64_t since) {
  return ReadPage<v1::LogLine>(
      sqlite_, "SELECT seq, message FROM logs WHERE job = ? AND seq > ? ORDER BY seq", job, since);
}

absl::StatusOr<v1::Code> Database::ReadCode(const std::string& job) {
  absl::StatusOr<v1::Code> code = absl::NotFoundError("the coordinator has no code for job " + job);
  RETURN_IF_ERROR(
      sqlite_.Run("SELECT message FROM code WHERE job = ?", {job}, [&](const Sqlite::Row& row) {
        if (!code.emplace().ParseFromString(row.Bytes(0)))
          code = absl::DataLossError("the code of job " + job + " is damaged");
        return false;
      }));
  return code;
}

}  // namespace lockstep::coordinator
