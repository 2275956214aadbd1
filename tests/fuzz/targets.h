#pragma once

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <vector>

// What libFuzzer and the property tests feed with bytes. A broken property is a failed CHECK.
namespace lockstep::fuzz {

struct Target {
  // Returns whether the input was accepted, or got far.
  std::function<bool(std::string_view)> run;
  // Good inputs to begin from.
  std::vector<std::string> seeds;
};

// job_file, data, checkpoint and rpc.
const std::map<std::string, Target>& Targets();

Target RpcTarget();

}  // namespace lockstep::fuzz
