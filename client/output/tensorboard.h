#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include <absl/status/statusor.h>

#include "lockstep/v1/job_service.pb.h"

// The output of --tensorboard.
namespace lockstep::client {

// Writes a job's metrics into a new TensorBoard event file, which it owns. It is not thread-safe.
class TensorBoardWriter {
 public:
  // Creates the file in `folder`. With an empty `folder`, the writer writes nothing.
  static absl::StatusOr<TensorBoardWriter> Open(const std::filesystem::path& folder);

  // Appends the metrics in `page`. After one error, later calls do nothing and succeed.
  absl::Status Write(const v1::ReadEventsResponse& page);

 private:
  TensorBoardWriter() = default;

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace lockstep::client
