#pragma once

#include <filesystem>
#include <fstream>
#include <string>

#include <absl/status/statusor.h>

#include "lockstep/v1/job_service.pb.h"

namespace lockstep::client {

// Writes a job's figures as a new event file that TensorBoard reads.
class TensorBoard {
 public:
  // With an empty `folder` it writes nothing.
  static absl::StatusOr<TensorBoard> Open(const std::filesystem::path& folder);

  // After an error it writes no more.
  absl::Status Write(const v1::ReadEventsResponse& page);

 private:
  TensorBoard() = default;

  std::filesystem::path path_;
  std::ofstream file_;
};

}  // namespace lockstep::client
