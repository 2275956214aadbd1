#include "coordinator/storage/sqlite_database.h"

#include <fcntl.h>
#include <sys/file.h>
#include <sys/stat.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <map>

#include "common/base/status.h"
#include "common/net/credentials.h"
#include "common/os/files.h"
#include "coordinator/storage/chart.h"
#include "coordinator/storage/history_table.h"
#include "coordinator/storage/sqlite.h"

namespace lockstep::coordinator {
namespace {

constexpr size_t kPageBytes = 256U << 10U;
constexpr uintmax_t kReservedBytes = 64U << 20U;
constexpr int64_t kProbeBytes = 1 << 20;

// Raise this with any change to the tables, and add the change to kMigrations.
constexpr int kDatabaseVersion = 4;

// Each entry takes the tables from one version to the next. The blobs are serialized messages:
// JobRecord, ProgressRecord, v1.Event, v1.LogLine, v1.Code and Chart.
constexpr std::array<std::string_view, kDatabaseVersion> kMigrations{R"sql(
  CREATE TABLE jobs (number INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, record BLOB NOT NULL);
  CREATE TABLE progress (job TEXT PRIMARY KEY, progress BLOB NOT NULL) WITHOUT ROWID;
  CREATE TABLE events (job TEXT, seq INTEGER, message BLOB NOT NULL, PRIMARY KEY (job, seq)) WITHOUT ROWID;
  CREATE TABLE logs (job TEXT, seq INTEGER, message BLOB NOT NULL, PRIMARY KEY (job, seq));
  )sql",
                                                                     R"sql(
  CREATE TABLE code (job TEXT PRIMARY KEY, message BLOB NOT NULL);
  )sql",
                                                                     R"sql(
  ALTER TABLE events ADD total INTEGER NOT NULL DEFAULT 0;
  ALTER TABLE logs ADD total INTEGER NOT NULL DEFAULT 0;
  UPDATE events SET total = sums.total FROM (
    SELECT job, seq, sum(length(message) + 32) OVER (PARTITION BY job ORDER BY seq) AS total FROM events
  ) AS sums WHERE sums.job = events.job AND sums.seq = events.seq;
  UPDATE logs SET total = sums.total FROM (
    SELECT job, seq, sum(length(message) + 32) OVER (PARTITION BY job ORDER BY seq) AS total FROM logs
  ) AS sums WHERE sums.job = logs.job AND sums.seq = logs.seq;
  CREATE TABLE milestones (job TEXT, seq INTEGER, message BLOB NOT NULL, total INTEGER NOT NULL, PRIMARY KEY (job, seq));
  CREATE TABLE charts (job TEXT PRIMARY KEY, message BLOB NOT NULL);
  CREATE TABLE settings (name TEXT PRIMARY KEY, value BLOB NOT NULL);
  )sql",
                                                                     R"sql(
  CREATE TABLE output_stored (job TEXT, worker TEXT, seq INTEGER NOT NULL, PRIMARY KEY (job, worker)) WITHOUT ROWID;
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
absl::StatusOr<std::vector<Message>> ReadPage(Sqlite& sqlite, std::string_view table,
                                              const JobId& job, int64_t since) {
  std::vector<Message> page;
  size_t bytes = 0;
  bool whole = true;
  RETURN_IF_ERROR(
      HistoryTable(sqlite, table, job).Read(since, [&](int64_t seq, std::string_view message) {
        whole = page.emplace_back().ParseFromString(message);
        page.back().set_seq(seq);
        bytes += message.size() + 1;
        return whole && bytes < kPageBytes;
      }));
  if (!whole) return absl::DataLossError(absl::StrCat("the history of job ", job, " is damaged"));
  return page;
}

class SqliteDatabase final : public Database {
 public:
  SqliteDatabase(std::filesystem::path folder, Descriptor lock, Sqlite sqlite)
      : folder_(std::move(folder)), lock_(std::move(lock)), sqlite_(std::move(sqlite)) {}

  // Reads the secret, or makes it in a new database.
  absl::Status ReadSecret();

  absl::StatusOr<std::vector<StoredJob>> LoadJobs() override;
  const std::string& secret() const override { return secret_; }
  absl::Status Commit(std::span<const JobChanges> changes, std::span<const JobLine> lines,
                      std::span<const JobId> forgotten) override;
  absl::Status Probe() override;
  absl::Status CheckRoom() const override;
  absl::StatusOr<int64_t> BytesUsed() override;
  absl::StatusOr<Chart> ReadChart(const JobId& job) override;
  absl::StatusOr<std::vector<v1::Event>> ReadEvents(const JobId& job, int64_t since) override;
  absl::StatusOr<std::vector<v1::LogLine>> ReadLogs(const JobId& job, int64_t since) override;
  absl::StatusOr<v1::Code> ReadCode(const JobId& job) override;

 private:
  absl::Status Transact(bool synced, absl::FunctionRef<absl::Status()> write);
  absl::Status StoreJob(const JobChanges& changes);
  absl::Status StoreEvents(const JobId& job, std::span<const v1::Event> events);
  absl::Status StoreLines(std::span<const JobLine> lines);
  absl::Status Forget(const JobId& job);

  const std::filesystem::path folder_;
  const Descriptor lock_;
  Sqlite sqlite_;
  std::string secret_;
};

absl::Status SqliteDatabase::ReadSecret() {
  RETURN_IF_ERROR(sqlite_.Run("SELECT value FROM settings WHERE name = 'secret'", {},
                              [&](const Sqlite::Row& row) {
                                secret_ = row.Bytes(0);
                                return false;
                              }));
  if (!secret_.empty()) return absl::OkStatus();
  secret_ = MakeSecret();
  return Transact(/*synced=*/true, [&] {
    return sqlite_.Run("INSERT INTO settings VALUES ('secret', ?)", {secret_});
  });
}

absl::StatusOr<std::vector<Database::StoredJob>> SqliteDatabase::LoadJobs() {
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

absl::Status SqliteDatabase::Transact(bool synced, absl::FunctionRef<absl::Status()> write) {
  RETURN_IF_ERROR(
      sqlite_.Script(absl::StrCat("PRAGMA synchronous = ", synced ? "FULL" : "NORMAL", "; BEGIN")));
  absl::Status status = write();
  if (status.ok()) status = sqlite_.Script("COMMIT");
  if (!status.ok()) sqlite_.Script("ROLLBACK").IgnoreError();
  return status;
}

absl::Status SqliteDatabase::Commit(std::span<const JobChanges> changes,
                                    std::span<const JobLine> lines,
                                    std::span<const JobId> forgotten) {
  if (changes.empty() && lines.empty() && forgotten.empty()) return absl::OkStatus();
  // Progress and logs come many times a second, and are not worth a sync each.
  const bool decided =
      std::ranges::any_of(changes, [](const JobChanges& job) { return job.record.has_value(); });
  return Transact(decided, [&] {
    for (const JobChanges& job : changes) RETURN_IF_ERROR(StoreJob(job));
    RETURN_IF_ERROR(StoreLines(lines));
    for (const JobId& job : forgotten) RETURN_IF_ERROR(Forget(job));
    return absl::OkStatus();
  });
}

absl::Status SqliteDatabase::Probe() {
  // The write-ahead log only starts from its beginning again once it has been copied back.
  sqlite_.Script("PRAGMA wal_checkpoint(TRUNCATE)").IgnoreError();
  RETURN_IF_ERROR(Transact(/*synced=*/true, [&] {
    return sqlite_.Run("REPLACE INTO settings VALUES ('probe', randomblob(?))", {kProbeBytes});
  }));
  return sqlite_.Script("DELETE FROM settings WHERE name = 'probe'");
}

absl::Status SqliteDatabase::CheckRoom() const {
  std::error_code error;
  const std::filesystem::space_info disk = std::filesystem::space(folder_, error);
  if (error || disk.available >= std::min(kReservedBytes, disk.capacity / 10))
    return absl::OkStatus();
  return absl::ResourceExhaustedError(
      absl::StrCat("the disk under the coordinator's ", folder_.string(),
                   " is nearly full, so it takes no new job; free some space"));
}

absl::StatusOr<int64_t> SqliteDatabase::BytesUsed() {
  int64_t bytes = 0;
  RETURN_IF_ERROR(
      sqlite_.Run("SELECT page_size * (page_count - freelist_count) FROM pragma_page_size, "
                  "pragma_page_count, pragma_freelist_count",
                  {}, [&](const Sqlite::Row& row) {
                    bytes = row.Integer(0);
                    return false;
                  }));
  return bytes;
}

absl::Status SqliteDatabase::Forget(const JobId& job) {
  for (const char* table :
       {"progress", "events", "milestones", "logs", "output_stored", "charts"}) {
    RETURN_IF_ERROR(
        sqlite_.Run(absl::StrCat("DELETE FROM ", table, " WHERE job = ?"), {job.str()}));
  }
  return sqlite_.Run("DELETE FROM jobs WHERE id = ?", {job.str()});
}

absl::Status SqliteDatabase::StoreJob(const JobChanges& changes) {
  if (changes.record) {
    RETURN_IF_ERROR(sqlite_.Run(
        "INSERT INTO jobs (id, record) VALUES (?1, ?2) ON CONFLICT (id) DO UPDATE SET record = ?2",
        {changes.job.str(), Sqlite::Blob{changes.record->SerializeAsString()}}));
  }
  if (changes.record && changes.record->has_outcome()) {
    RETURN_IF_ERROR(sqlite_.Run("DELETE FROM code WHERE job = ?", {changes.job.str()}));
  } else if (!changes.code.empty()) {
    RETURN_IF_ERROR(sqlite_.Run("INSERT INTO code VALUES (?, ?)",
                                {changes.job.str(), Sqlite::Blob{changes.code}}));
  }
  RETURN_IF_ERROR(StoreEvents(changes.job, changes.events));
  return sqlite_.Run("REPLACE INTO progress VALUES (?, ?)",
                     {changes.job.str(), Sqlite::Blob{changes.progress.SerializeAsString()}});
}

absl::Status SqliteDatabase::StoreEvents(const JobId& job, std::span<const v1::Event> events) {
  HistoryTable recent(sqlite_, "events", job);
  for (const v1::Event& event : events)
    RETURN_IF_ERROR(recent.Append(event.SerializeAsString(), event.seq()));
  if (!recent.trim_due()) return absl::OkStatus();

  // The chart takes in the events before they are deleted.
  ASSIGN_OR_RETURN(const Chart chart, ReadChart(job));
  RETURN_IF_ERROR(sqlite_.Run("REPLACE INTO charts VALUES (?, ?)",
                              {job.str(), Sqlite::Blob{chart.SerializeAsString()}}));
  HistoryTable milestones(sqlite_, "milestones", job);
  absl::Status moved;
  RETURN_IF_ERROR(recent.Trim(kEventBytesKept, [&](int64_t seq, std::string_view message) {
    if (v1::Event event;
        event.ParseFromString(message) && !event.has_step() && !event.has_metrics())
      moved = milestones.Append(message, seq);
    return moved.ok();
  }));
  RETURN_IF_ERROR(moved);
  return milestones.trim_due() ? milestones.Trim(kMilestoneBytesKept) : absl::OkStatus();
}

absl::Status SqliteDatabase::StoreLines(std::span<const JobLine> lines) {
  std::map<JobId, HistoryTable> tables;
  // This is the `seq` of the last line that is stored, for each job and worker.
  std::map<std::pair<JobId, WorkerId>, int64_t> stored;
  for (const auto& [job, line, worker, worker_seq] : lines) {
    if (!worker.empty()) {
      const auto [entry, is_new] = stored.try_emplace({job, worker});
      int64_t& last = entry->second;
      if (is_new) {
        RETURN_IF_ERROR(sqlite_.Run("SELECT seq FROM output_stored WHERE job = ? AND worker = ?",
                                    {job.str(), worker.str()}, [&](const Sqlite::Row& row) {
                                      last = row.Integer(0);
                                      return false;
                                    }));
      }
      if (worker_seq <= last) continue;
      last = worker_seq;
    }
    RETURN_IF_ERROR(tables.try_emplace(job, sqlite_, "logs", job)
                        .first->second.Append(line.SerializeAsString()));
  }
  for (const auto& [source, last] : stored) {
    RETURN_IF_ERROR(sqlite_.Run("REPLACE INTO output_stored VALUES (?, ?, ?)",
                                {source.first.str(), source.second.str(), last}));
  }
  for (auto& [job, table] : tables) {
    if (table.trim_due()) RETURN_IF_ERROR(table.Trim(kLogBytesKept));
  }
  return absl::OkStatus();
}

absl::StatusOr<Chart> SqliteDatabase::ReadChart(const JobId& job) {
  Chart chart;
  RETURN_IF_ERROR(sqlite_.Run("SELECT message FROM charts WHERE job = ?", {job.str()},
                              [&](const Sqlite::Row& row) {
                                if (!chart.ParseFromString(row.Bytes(0))) chart.Clear();
                                return false;
                              }));
  v1::Event event;
  RETURN_IF_ERROR(HistoryTable(sqlite_, "events", job)
                      .Read(chart.seq(), [&](int64_t /*seq*/, std::string_view message) {
                        if (event.ParseFromString(message)) ExtendChart(chart, event);
                        return true;
                      }));
  return chart;
}

absl::StatusOr<std::vector<v1::Event>> SqliteDatabase::ReadEvents(const JobId& job, int64_t since) {
  ASSIGN_OR_RETURN(auto older, ReadPage<v1::Event>(sqlite_, "milestones", job, since));
  if (!older.empty()) return older;
  return ReadPage<v1::Event>(sqlite_, "events", job, since);
}

absl::StatusOr<std::vector<v1::LogLine>> SqliteDatabase::ReadLogs(const JobId& job, int64_t since) {
  if (since < 0) {
    ASSIGN_OR_RETURN(const int64_t last, HistoryTable(sqlite_, "logs", job).Last());
    since += last;
  }
  return ReadPage<v1::LogLine>(sqlite_, "logs", job, since);
}

absl::StatusOr<v1::Code> SqliteDatabase::ReadCode(const JobId& job) {
  absl::StatusOr<v1::Code> code =
      absl::NotFoundError("the coordinator has no code for job " + job.str());
  RETURN_IF_ERROR(sqlite_.Run(
      "SELECT message FROM code WHERE job = ?", {job.str()}, [&](const Sqlite::Row& row) {
        if (!code.emplace().ParseFromString(row.Bytes(0)))
          code = absl::DataLossError("the code of job " + job.str() + " is damaged");
        return false;
      }));
  return code;
}

}  // namespace

absl::StatusOr<std::unique_ptr<Database>> OpenSqliteDatabase(
    const std::filesystem::path& state_dir) {
  ASSIGN_OR_RETURN(Descriptor lock, LockFolder(state_dir));
  const std::filesystem::path path = state_dir / "lockstep.db";
  // The file holds the jobs' code and environment. SQLite gives its other files the same mode.
  if (const Descriptor file(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0600)); !file.valid())
    return FileError("open", path);
  chmod(path.c_str(), 0600);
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
  RETURN_IF_ERROR(sqlite.Script("PRAGMA journal_mode = WAL; PRAGMA journal_size_limit = 8388608"));
  for (; version < kDatabaseVersion; ++version) {
    RETURN_IF_ERROR(sqlite.Script(absl::StrCat("BEGIN;", kMigrations.at(version),
                                               "PRAGMA user_version = ", version + 1, "; COMMIT")));
  }
  auto database = std::make_unique<SqliteDatabase>(state_dir, std::move(lock), std::move(sqlite));
  RETURN_IF_ERROR(database->ReadSecret());
  return database;
}

}  // namespace lockstep::coordinator
