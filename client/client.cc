#include "client/client.h"

#include <iostream>
#include <utility>

#include <absl/time/clock.h>

#include "common/rpc.h"
#include "common/status.h"
#include "common/text.h"
#include "lockstep/v1/job_service.grpc.pb.h"

namespace lockstep::client {
namespace {

using Stub = v1::JobService::Stub;

// Longer than the coordinator holds back an answer to a read that waits.
constexpr absl::Duration kCallTimeout = absl::Seconds(20);
constexpr absl::Duration kRetryDelay = absl::Milliseconds(100);
constexpr size_t kSlowBytesPerSecond = 100'000;

}  // namespace

class Client::Connection {
 public:
  explicit Connection(Address address)
      : address_(std::move(address)), stub_(OpenChannel(address_)) {}

  template <typename Request, typename Response>
  absl::StatusOr<Response> Call(grpc::Status (Stub::*method)(grpc::ClientContext*, const Request&,
                                                             Response*),
                                const Request& request) {
    grpc::ClientContext context;
    const absl::Duration sending = absl::Seconds(request.ByteSizeLong() / kSlowBytesPerSecond);
    context.set_deadline(absl::ToChronoTime(absl::Now() + kCallTimeout + sending));
    Response response;
    const absl::Status status = FromGrpc((stub_.*method)(&context, request, &response));
    if (status.ok()) return response;
    if (absl::IsUnavailable(status) || absl::IsDeadlineExceeded(status) ||
        absl::IsCancelled(status) || absl::IsUnimplemented(status)) {
      return absl::UnavailableError(
          absl::StrCat("cannot reach a coordinator at ", address_.ToString(),
                       "; start lockstep-coordinator, or give its address with --coordinator or "
                       "LOCKSTEP_COORDINATOR"));
    }
    return status;
  }

 private:
  const Address address_;
  Stub stub_;
};

absl::StatusOr<std::unique_ptr<Client>> Client::Open(const std::string& coordinator) {
  ASSIGN_OR_RETURN(Address address, Address::Parse(coordinator));
  return std::make_unique<Client>(std::move(address));
}

Client::Client(Address coordinator)
    : connection_(std::make_unique<Connection>(std::move(coordinator))) {}

Client::~Client() = default;

absl::StatusOr<std::string> Client::Submit(const v1::JobSpec& spec, bool fresh,
                                           std::optional<v1::Code> code) {
  v1::SubmitJobRequest request;
  *request.mutable_spec() = spec;
  request.set_fresh(fresh);
  if (code) *request.mutable_code() = *std::move(code);
  ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::SubmitJob, request));
  return response.job();
}

absl::StatusOr<std::string> Client::Cancel(const std::string& job, bool now, int signal) {
  v1::CancelJobRequest request;
  request.set_job(ValidUtf8(job));
  request.set_now(now);
  request.set_signal(signal);
  ASSIGN_OR_RETURN(const auto response, connection_->Call(&Stub::CancelJob, request));
  return response.job();
}

absl::StatusOr<v1::ScaleJobResponse> Client::Scale(const std::string& job, std::optional<int> min,
                                                   std::optional<int> max) {
  v1::ScaleJobRequest request;
  request.set_job(ValidUtf8(job));
  if (min) request.set_min(*min);
  if (max) request.set_max(*max);
  return connection_->Call(&Stub::ScaleJob, request);
}

absl::Status Client::Drain(const std::string& node, bool undo) {
  v1::DrainNodeRequest request;
  request.set_node(ValidUtf8(node));
  request.set_undo(undo);
  return connection_->Call(&Stub::DrainNode, request).status();
}

absl::StatusOr<v1::GetStatusResponse> Client::Status(const std::string& job) {
  v1::GetStatusRequest request;
  request.set_job(ValidUtf8(job));
  return connection_->Call(&Stub::GetStatus, request);
}

absl::StatusOr<v1::ProfileJobResponse> Client::Profile(const std::string& job) {
  v1::ProfileJobRequest request;
  request.set_job(ValidUtf8(job));
  return connection_->Call(&Stub::ProfileJob, request);
}

// `take` moves the request on past a page, and returns whether to go on.
template <typename Method, typename Request, typename Take>
absl::Status Client::ReadPages(Method method, Request request, Take take) {
  request.set_job(ValidUtf8(request.job()));
  bool reached = false;
  bool away = false;
  while (true) {
    const absl::Time began = absl::Now();
    auto page = connection_->Call(method, request);
    // It may be this process that stood still, as after Ctrl-Z.
    if (!page.ok() && absl::Now() - began >= kCallTimeout)
      page = connection_->Call(method, request);
    if (page.ok()) {
      reached = true;
      away = false;
      request.set_job(page->job());  // A name could come to mean a newer job.
      if (!take(*page, request)) return absl::OkStatus();
    } else if (reached && patient_ && absl::IsUnavailable(page.status())) {
      if (!std::exchange(away, true)) {
        std::cerr << "lockstep: waiting for the coordinator to come back\n";
      }
      absl::SleepFor(kRetryDelay);
    } else {
      return page.status();
    }
  }
}

absl::Status Client::ReadEvents(const std::string& job, int64_t since, bool follow,
                                absl::FunctionRef<void(const v1::ReadEventsResponse&)> take) {
  v1::ReadEventsRequest first;
  first.set_job(job);
  first.set_since(since);
  return ReadPages(&Stub::ReadEvents, first,
                   [&](const v1::ReadEventsResponse& page, v1::ReadEventsRequest& next) {
                     take(page);
                     if (!page.events().empty()) next.set_since(page.events().rbegin()->seq());
                     next.set_wait(follow);
                     return page.final_state() == v1::JOB_STATE_UNSPECIFIED &&
                            (follow || !page.events().empty());
                   });
}

absl::Status Client::ReadLogs(const std::string& job, bool follow,
                              absl::FunctionRef<void(const v1::ReadLogsResponse&)> take) {
  v1::ReadLogsRequest first;
  first.set_job(job);
  return ReadPages(&Stub::ReadLogs, first,
                   [&](const v1::ReadLogsResponse& page, v1::ReadLogsRequest& next) {
                     take(page);
                     if (!page.lines().empty()) next.set_since(page.lines().rbegin()->seq());
                     next.set_wait(follow);
                     return !page.complete() && (follow || !page.lines().empty());
                   });
}

}  // namespace lockstep::client
