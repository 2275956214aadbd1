#pragma once

#include <string>

#include <absl/status/statusor.h>

#include "client/cluster/local_cluster.h"
#include "client/launch/rendezvous.h"
#include "common/os/signals.h"
#include "lockstep/v1/job.pb.h"

// This file runs `lockstep run` as one node of a launch, which launch.proto describes.
namespace lockstep::client {

struct NodeOptions {
  Rendezvous rendezvous;
  // This is the job as this node's own command line gives it.
  v1::JobSpec spec;
  // Only the slots, the device and the address to advertise are read.
  LocalCluster::WorkerOptions worker;
  bool fresh = false;
  bool insecure = false;
  bool json = false;
  std::string tensorboard_folder;
};

// Takes part in the launch until its job has ended, and returns the command's exit status. SIGTERM
// takes this node out of the launch, and any other of the `signals` cancels the job.
absl::StatusOr<int> RunAsNode(NodeOptions options, SignalReader& signals);

}  // namespace lockstep::client
