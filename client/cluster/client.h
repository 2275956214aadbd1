#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>

#include <absl/functional/function_ref.h>
#include <absl/status/statusor.h>

#include "client/commands/commands.h"
#include "common/net/address.h"
#include "common/net/credentials.h"
#include "lockstep/v1/job_service.pb.h"

namespace lockstep::client {

// JobService, with errors worded for the terminal. Thread-safe.
class Client {
 public:
  // Nothing is sent yet.
  static absl::StatusOr<std::unique_ptr<Client>> Open(const Arguments& arguments);
  Client(Address coordinator, const Credentials& credentials);
  ~Client();

  // These return the job's id. A submit whose answer is lost is repeated, and makes one job.
  absl::StatusOr<std::string> Submit(v1::SubmitJobRequest request);
  absl::StatusOr<std::string> Pause(const std::string& job);
  absl::StatusOr<std::string> Resume(const std::string& job);
  absl::StatusOr<std::string> Cancel(const std::string& job, bool now, int signal = 0);
  absl::StatusOr<v1::ScaleJobResponse> Scale(const std::string& job, std::optional<int> min,
                                             std::optional<int> max);
  absl::Status Drain(const std::string& node, bool undo);
  // Of one job, or of everything if `job` is empty.
  absl::StatusOr<v1::GetStatusResponse> Status(const std::string& job, bool brief = false);
  absl::Status DialBack(const Address& own);
  absl::StatusOr<v1::ProfileJobResponse> Profile(const std::string& job);

  // These pass on each page after `since`, up to the present, or with `follow` up to the job's end.
  // Once they have reached the coordinator, they wait for it if it goes away.
  absl::Status ReadEvents(const std::string& job, int64_t since, bool follow,
                          absl::FunctionRef<void(const v1::ReadEventsResponse&)> take);
  absl::Status ReadLogs(const std::string& job, int64_t since, bool follow,
                        absl::FunctionRef<void(const v1::ReadLogsResponse&)> take);
  // Makes them fail instead of waiting.
  void StopWaiting() { patient_ = false; }
  // No call takes longer from now on.
  void SetTimeout(absl::Duration timeout);

 private:
  class Connection;

  template <typename Method, typename Request, typename Take>
  absl::Status ReadPages(Method method, Request request, Take take);

  const std::unique_ptr<Connection> connection_;
  std::atomic<bool> patient_ = true;
};

}  // namespace lockstep::client
