#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// The fuzz targets, which libFuzzer (fuzzer.cc) and the property tests (property_test.cc) feed with
// bytes. A target fails a CHECK when a property is broken.
namespace lockstep::fuzz {

struct Target {
  // Runs one input, and returns whether the code under test accepted it or got far with it.
  std::function<bool(std::string_view)> run;
  // Mutation begins from these valid inputs.
  std::vector<std::string> seeds;
};

// Returns the targets by name: job_file, data, checkpoint and rpc.
const std::map<std::string, Target>& Targets();

// Returns the target that sends requests to a coordinator. It is defined in rpc_target.cc.
Target RpcTarget();

}  // namespace lockstep::fuzz
