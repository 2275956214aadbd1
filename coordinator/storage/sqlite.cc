#include "coordinator/storage/sqlite.h"

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_cat.h>
#include <sqlite3.h>

namespace lockstep::coordinator {
namespace {

int Bind(sqlite3_stmt* statement, int index, const Sqlite::Value& value) {
  // SQLite would take the null pointer of an empty view for NULL.
  const auto data = [](std::string_view bytes) { return bytes.empty() ? "" : bytes.data(); };
  if (const auto* text = std::get_if<std::string_view>(&value)) {
    return sqlite3_bind_text64(statement, index, data(*text), text->size(), SQLITE_STATIC,
                               SQLITE_UTF8);
  }
  if (const auto* blob = std::get_if<Sqlite::Blob>(&value)) {
    return sqlite3_bind_blob64(statement, index, data(blob->bytes), blob->bytes.size(),
                               SQLITE_STATIC);
  }
  return sqlite3_bind_int64(statement, index, std::get<int64_t>(value));
}

}  // namespace

void Sqlite::Closer::operator()(sqlite3* connection) const { sqlite3_close_v2(connection); }
void Sqlite::Closer::operator()(sqlite3_stmt* statement) const { sqlite3_finalize(statement); }

int64_t Sqlite::Row::Integer(int column) const { return sqlite3_column_int64(statement_, column); }

std::string_view Sqlite::Row::Bytes(int column) const {
  const auto* data = static_cast<const char*>(sqlite3_column_blob(statement_, column));
  return {data, static_cast<size_t>(sqlite3_column_bytes(statement_, column))};
}

absl::StatusOr<Sqlite> Sqlite::Open(const std::filesystem::path& path) {
  Sqlite sqlite;
  sqlite3* connection = nullptr;
  const int result = sqlite3_open_v2(path.c_str(), &connection,
                                     SQLITE_OPEN_READWRITE | SQLITE_OPEN_CREATE, nullptr);
  sqlite.path_ = path;
  sqlite.connection_.reset(connection);
  if (result != SQLITE_OK) return sqlite.Error();
  return sqlite;
}

absl::Status Sqlite::Script(const std::string& sql) {
  const int result = sqlite3_exec(connection_.get(), sql.c_str(), nullptr, nullptr, nullptr);
  return result == SQLITE_OK ? absl::OkStatus() : Error();
}

absl::Status Sqlite::Run(const std::string& sql, std::initializer_list<Value> values,
                         absl::FunctionRef<bool(const Row&)> visit) {
  auto& statement = statements_[sql];
  if (statement == nullptr) {
    sqlite3_stmt* prepared = nullptr;
    if (sqlite3_prepare_v2(connection_.get(), sql.c_str(), -1, &prepared, nullptr) != SQLITE_OK) {
      return Error();
    }
    statement.reset(prepared);
  }
  const absl::Cleanup reset = [&] { sqlite3_reset(statement.get()); };
  for (int index = 1; const Value& value : values) {
    if (Bind(statement.get(), index++, value) != SQLITE_OK) return Error();
  }
  while (true) {
    const int result = sqlite3_step(statement.get());
    if (result != SQLITE_ROW && result != SQLITE_DONE) return Error();
    if (result == SQLITE_DONE || !visit(Row(statement.get()))) return absl::OkStatus();
  }
}

absl::Status Sqlite::Error() const {
  const int code = sqlite3_errcode(connection_.get());
  // A quota that is used up shows as an I/O error.
  return {code == SQLITE_FULL || code == SQLITE_IOERR ? absl::StatusCode::kResourceExhausted
                                                      : absl::StatusCode::kInternal,
          absl::StrCat("the database ", path_, " failed: ", sqlite3_errmsg(connection_.get()))};
}

}  // namespace lockstep::coordinator
