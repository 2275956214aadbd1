#pragma once

#include <filesystem>
#include <memory>

#include <absl/status/statusor.h>

#include "coordinator/storage/database.h"

namespace lockstep::coordinator {

// Opens the SQLite database `state_dir`/lockstep.db. It creates the folder and the tables if need
// be, and migrates an older format. It fails if another process has the folder open.
absl::StatusOr<std::unique_ptr<Database>> OpenSqliteDatabase(
    const std::filesystem::path& state_dir);

}  // namespace lockstep::coordinator
