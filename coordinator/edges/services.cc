#include "coordinator/edges/services.h"

#include <functional>

#include "common/protocol.h"
#include "common/rpc.h"
#include "common/status.h"
#include "lockstep/v1/job_service.grpc.pb.h"
#include "lockstep/v1/store_service.grpc.pb.h"
#include "lockstep/v1/trainer_service.grpc.pb.h"
#include "lockstep/v1/worker_service.grpc.pb.h"

namespace lockstep::coordinator {
namespace {

using Context = grpc::CallbackServerContext;
using Reactor = grpc::ServerUnaryReactor;

Dispatcher::Done Finisher(Reactor* reactor) {
  return [reactor](const absl::Status& status) { reactor->Finish(ToGrpc(status)); };
}

Reactor* Finished(Context* context, const absl::Status& status) {
  Reactor* reactor = context->DefaultReactor();
  reactor->Finish(ToGrpc(status));
  return reactor;
}

Reactor* Change(Dispatcher& dispatcher, Context* context,
                std::function<absl::Status(Cluster&, absl::Time)> change) {
  Reactor* reactor = context->DefaultReactor();
  dispatcher.Change(std::move(change), Finisher(reactor));
  return reactor;
}

Reactor* Ask(Dispatcher& dispatcher, Context* context, Dispatcher::Query query) {
  Reactor* reactor = context->DefaultReactor();
  dispatcher.Ask(std::move(query), Finisher(reactor));
  return reactor;
}

class JobService final : public v1::JobService::CallbackService {
 public:
  explicit JobService(Dispatcher& dispatcher) : dispatcher_(dispatcher) {}

  Reactor* SubmitJob(Context* context, const v1::SubmitJobRequest* request,
                     v1::SubmitJobResponse* response) override {
    response->set_job(RandomToken());
    return Change(dispatcher_, context, [=](Cluster& cluster, absl::Time now) {
      return cluster.Submit(response->job(), *request, now);
    });
  }

  Reactor* CancelJob(Context* context, const v1::CancelJobRequest* request,
                     v1::CancelJobResponse* response) override {
    return Change(dispatcher_, context, [=](Cluster& cluster, absl::Time now) -> absl::Status {
      ASSIGN_OR_RETURN(Job * job, cluster.Resolve(request->job()));
      job->Cancel(request->now(), now, request->signal());
      response->set_job(job->record().id());
      return absl::OkStatus();
    });
  }

  Reactor* ScaleJob(Context* context, const v1::ScaleJobRequest* request,
                    v1::ScaleJobResponse* response) override {
    return Change(dispatcher_, context, [=](Cluster& cluster, absl::Time /*now*/) -> absl::Status {
      ASSIGN_OR_RETURN(Job * job, cluster.Resolve(request->job()));
      RETURN_IF_ERROR(
          job->Scale(request->has_min() ? std::optional(request->min()) : std::nullopt,
                     request->has_max() ? std::optional(request->max()) : std::nullopt));
      response->set_min(job->record().spec().workers().min());
      response->set_max(job->record().spec().workers().max());
      return absl::OkStatus();
    });
  }

  Reactor* DrainNode(Context* context, const v1::DrainNodeRequest* request,
                     v1::DrainNodeResponse* /*response*/) override {
    return Change(dispatcher_, context, [=](Cluster& cluster, absl::Time /*now*/) {
      return cluster.Drain(request->node(), request->undo());
    });
  }

  Reactor* GetStatus(Context* context, const v1::GetStatusRequest* request,
                     v1::GetStatusResponse* response) override {
    return Ask(dispatcher_, context, [=](Cluster& cluster, Database&) -> absl::StatusOr<bool> {
      if (request->job().empty()) {
        *response = cluster.Describe();
      } else {
        ASSIGN_OR_RETURN(const Job* job, cluster.Resolve(request->job()));
        *response->add_jobs() = job->Describe(cluster.now());
      }
      return true;
    });
  }

  Reactor* ReadEvents(Context* context, const v1::ReadEventsRequest* request,
                      v1::ReadEventsResponse* response) override {
    return Ask(
        dispatcher_, context, [=](Cluster& cluster, Database& database) -> absl::StatusOr<bool> {
          ASSIGN_OR_RETURN(const Job* job, cluster.Resolve(request->job()));
          response->set_job(job->record().id());
          ASSIGN_OR_RETURN(auto page, database.ReadEvents(response->job(), request->since()));
          if (job->finished() && (page.empty() || page.back().has_finished())) {
            response->set_final_state(job->record().outcome().state());
          }
          for (v1::Event& event : page) *response->add_events() = std::move(event);
          return !page.empty() || job->finished() || !request->wait();
        });
  }

  Reactor* ReadLogs(Context* context, const v1::ReadLogsRequest* request,
                    v1::ReadLogsResponse* response) override {
    return Ask(dispatcher_, context,
               [=](Cluster& cluster, Database& database) -> absl::StatusOr<bool> {
                 ASSIGN_OR_RETURN(const Job* job, cluster.Resolve(request->job()));
                 response->set_job(job->record().id());
                 ASSIGN_OR_RETURN(auto page, database.ReadLogs(response->job(), request->since()));
                 response->set_complete(job->finished() && page.empty());
                 for (v1::LogLine& line : page) *response->add_lines() = std::move(line);
                 return !page.empty() || job->finished() || !request->wait();
               });
  }

  Reactor* ProfileJob(Context* context, const v1::ProfileJobRequest* request,
                      v1::ProfileJobResponse* response) override {
    return Ask(dispatcher_, context,
               [=, asked = false](Cluster& cluster, Database&) mutable -> absl::StatusOr<bool> {
                 ASSIGN_OR_RETURN(Job * job, cluster.Resolve(request->job()));
                 if (!std::exchange(asked, true)) RETURN_IF_ERROR(job->AskForTimelines());
                 // If a trainer never answers, this is the reply when the query's time is up.
                 *response = job->Profile();
                 return !job->AwaitsTimelines();
               });
  }

 private:
  Dispatcher& dispatcher_;
};

class WorkerService final : public v1::WorkerService::CallbackService {
 public:
  explicit WorkerService(Dispatcher& dispatcher) : dispatcher_(dispatcher) {}

  grpc::ServerBidiReactor<v1::AttachWorkerRequest, v1::AttachWorkerResponse>* AttachWorker(
      Context* /*context*/) override {
    return Stream<v1::AttachWorkerRequest, v1::AttachWorkerResponse>::Open(
        std::bind_front(&Dispatcher::OnWorker, &dispatcher_));
  }

  Reactor* FetchCode(Context* context, const v1::FetchCodeRequest* request,
                     v1::FetchCodeResponse* response) override {
    return Ask(dispatcher_, context, [=](Cluster&, Database& database) -> absl::StatusOr<bool> {
      ASSIGN_OR_RETURN(*response->mutable_code(), database.ReadCode(request->job()));
      return true;
    });
  }

 private:
  Dispatcher& dispatcher_;
};

class TrainerService final : public v1::TrainerService::CallbackService {
 public:
  explicit TrainerService(Dispatcher& dispatcher) : dispatcher_(dispatcher) {}

  grpc::ServerBidiReactor<v1::AttachTrainerRequest, v1::AttachTrainerResponse>* AttachTrainer(
      Context* /*context*/) override {
    return Stream<v1::AttachTrainerRequest, v1::AttachTrainerResponse>::Open(
        std::bind_front(&Dispatcher::OnTrainer, &dispatcher_));
  }

  Reactor* ReportFailure(Context* context, const v1::ReportFailureRequest* request,
                         v1::ReportFailureResponse* /*response*/) override {
    return Change(dispatcher_, context, [=](Cluster& cluster, absl::Time now) {
      if (Job* job = cluster.Find(request->job())) job->OnFailure(*request, now);
      return absl::OkStatus();
    });
  }

 private:
  Dispatcher& dispatcher_;
};

// A Get that stops waiting when its caller does. It deletes itself, as gRPC's reactors do.
class WaitingGet final : public Reactor {
 public:
  WaitingGet(Rendezvous& rendezvous, const v1::GetRequest& request, v1::GetResponse& response)
      : rendezvous_(rendezvous), request_(request) {
    rendezvous.Get(request, response, Finisher(this));
  }

  void OnCancel() override { rendezvous_.Cancel(request_); }
  void OnDone() override { delete this; }

 private:
  Rendezvous& rendezvous_;
  const v1::GetRequest& request_;
};

class StoreService final : public v1::StoreService::CallbackService {
 public:
  explicit StoreService(Rendezvous& rendezvous) : rendezvous_(rendezvous) {}

  Reactor* Set(Context* context, const v1::SetRequest* request,
               v1::SetResponse* /*response*/) override {
    return Finished(context, rendezvous_.Set(*request));
  }

  Reactor* Get(Context* /*context*/, const v1::GetRequest* request,
               v1::GetResponse* response) override {
    return new WaitingGet(rendezvous_, *request, *response);
  }

  Reactor* Add(Context* context, const v1::AddRequest* request,
               v1::AddResponse* response) override {
    return Finished(context, rendezvous_.Add(*request, *response));
  }

 private:
  Rendezvous& rendezvous_;
};

}  // namespace

std::vector<std::unique_ptr<grpc::Service>> MakeServices(Dispatcher& dispatcher,
                                                         Rendezvous& rendezvous) {
  std::vector<std::unique_ptr<grpc::Service>> services;
  services.push_back(std::make_unique<JobService>(dispatcher));
  services.push_back(std::make_unique<WorkerService>(dispatcher));
  services.push_back(std::make_unique<TrainerService>(dispatcher));
  services.push_back(std::make_unique<StoreService>(rendezvous));
  return services;
}

}  // namespace lockstep::coordinator
