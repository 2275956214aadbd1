#pragma once

#include <array>
#include <filesystem>
#include <map>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "common/base/ids.h"
#include "common/os/files.h"
#include "lockstep/v1/worker_service.pb.h"

// This file does what v1::LogsSpec asks for, with the same folders and files as torchrun.
namespace lockstep::daemon {

// A TrainerLogs owns the files that one trainer's output goes to, and knows which of its lines are
// shown. By default there are no files, and all lines are shown. It is not thread-safe.
class TrainerLogs {
 public:
  // Writes bytes from the trainer to the stream's file. After an error the file is closed, and the
  // stream is shown instead.
  absl::Status Write(std::string_view bytes, bool from_stderr);
  // Returns whether the line is shown. It also copies the line to the filtered file if it belongs
  // there.
  bool Route(std::string_view line, bool from_stderr);
  // Returns what goes before a line of the stream in place of the node and the rank.
  const std::optional<std::string>& prefix(bool from_stderr) const {
    return streams_.at(from_stderr ? 1 : 0).prefix;
  }

  // Returns the trainer's own folder, or an empty path if it has none.
  const std::filesystem::path& folder() const { return folder_; }

 private:
  friend class LogFolders;

  struct Stream {
    bool shown = true;
    std::optional<std::string> prefix;
    std::filesystem::path path;
    Descriptor file;
    std::vector<std::string> filters;
    Descriptor filtered_file;
  };

  std::filesystem::path folder_;
  // These are standard output and standard error.
  std::array<Stream, 2> streams_;
};

// A LogFolders makes the folder of each job's log files on this node, which is never removed. It is
// not thread-safe.
class LogFolders {
 public:
  // Creates the files for a trainer that is about to start. If it makes a folder whose place the
  // user has not chosen, it calls `announce` with that.
  absl::StatusOr<TrainerLogs> Open(const v1::Assignment& assignment,
                                   absl::FunctionRef<void(const std::filesystem::path&)> announce);

 private:
  struct Run {
    std::filesystem::path folder;
    // This counts the starts of each local rank.
    std::map<int, int> starts;
  };

  std::map<JobId, Run> runs_;
};

}  // namespace lockstep::daemon
