#include "coordinator/storage/history_table.h"

#include <utility>

#include "common/base/status.h"

namespace lockstep::coordinator {
namespace {

// SQLite adds about this much to a row, so empty rows count too.
constexpr int64_t kRowBytes = 32;
constexpr int64_t kTrimEvery = 256 << 10;

}  // namespace

absl::Status HistoryTable::FindEnd() {
  if (std::exchange(found_end_, true)) return absl::OkStatus();
  return sqlite_.Run(
      "SELECT seq, total FROM " + table_ + " WHERE job = ? ORDER BY seq DESC LIMIT 1", {job_.str()},
      [&](const Sqlite::Row& row) {
        last_seq_ = row.Integer(0);
        total_ = row.Integer(1);
        return false;
      });
}

absl::Status HistoryTable::Append(std::string_view message, std::optional<int64_t> seq) {
  RETURN_IF_ERROR(FindEnd());
  last_seq_ = seq.value_or(last_seq_ + 1);
  const int64_t before = std::exchange(total_, total_ + std::ssize(message) + kRowBytes);
  trim_due_ = trim_due_ || before / kTrimEvery != total_ / kTrimEvery;
  return sqlite_.Run("INSERT INTO " + table_ + " VALUES (?, ?, ?, ?)",
                     {job_.str(), last_seq_, Sqlite::Blob{message}, total_});
}

absl::Status HistoryTable::Read(int64_t since, Visitor visit) {
  return sqlite_.Run(
      "SELECT seq, message FROM " + table_ + " WHERE job = ? AND seq > ? ORDER BY seq",
      {job_.str(), since},
      [&](const Sqlite::Row& row) { return visit(row.Integer(0), row.Bytes(1)); });
}

absl::StatusOr<int64_t> HistoryTable::Last() {
  RETURN_IF_ERROR(FindEnd());
  return last_seq_;
}

absl::Status HistoryTable::Trim(int64_t bytes, Visitor visit) {
  RETURN_IF_ERROR(FindEnd());
  int64_t last_to_go = 0;
  bool visiting = true;
  RETURN_IF_ERROR(
      sqlite_.Run("SELECT seq, total, message FROM " + table_ + " WHERE job = ? ORDER BY seq",
                  {job_.str()}, [&](const Sqlite::Row& row) {
                    if (row.Integer(1) > total_ - bytes) return false;
                    last_to_go = row.Integer(0);
                    visiting = visiting && visit(last_to_go, row.Bytes(2));
                    return true;
                  }));
  return sqlite_.Run("DELETE FROM " + table_ + " WHERE job = ? AND seq <= ?",
                     {job_.str(), last_to_go});
}

}  // namespace lockstep::coordinator
