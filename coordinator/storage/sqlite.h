#pragma once

#include <cstdint>
#include <filesystem>
#include <initializer_list>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <variant>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

struct sqlite3;
struct sqlite3_stmt;

namespace lockstep::coordinator {

// Sqlite owns a connection to an SQLite file, and keeps its statements prepared. ResourceExhausted
// from any method means that the disk is full. It is not thread-safe.
class Sqlite {
 public:
  struct Blob {
    std::string_view bytes;
  };
  using Value = std::variant<int64_t, std::string_view, Blob>;

  // A Row is the current row of a query, and is valid only during its visit.
  class Row {
   public:
    explicit Row(sqlite3_stmt* statement) : statement_(statement) {}
    int64_t Integer(int column) const;
    std::string_view Bytes(int column) const;

   private:
    sqlite3_stmt* statement_;
  };

  static absl::StatusOr<Sqlite> Open(const std::filesystem::path& path);

  // Runs statements that take no values.
  absl::Status Script(const std::string& sql);
  // Runs one statement. `visit` sees each row, and returns whether it wants another.
  absl::Status Run(
      const std::string& sql, std::initializer_list<Value> values,
      absl::FunctionRef<bool(const Row&)> visit = [](const Row&) { return true; });

 private:
  struct Closer {
    void operator()(sqlite3* connection) const;
    void operator()(sqlite3_stmt* statement) const;
  };

  Sqlite() = default;
  absl::Status Error() const;

  std::string path_;
  std::unique_ptr<sqlite3, Closer> connection_;
  std::map<std::string, std::unique_ptr<sqlite3_stmt, Closer>> statements_;
};

}  // namespace lockstep::coordinator
