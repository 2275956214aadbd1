#pragma once

#include <filesystem>
#include <map>
#include <string>

#include <absl/time/time.h>

namespace lockstep::daemon {

// Names a temporary folder for each job on this node, and removes it some time after the job's last
// trainer here. Whoever first needs a folder creates it.
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  Scratch& operator=(const Scratch&) = delete;
  ~Scratch();

  // Also says that the job is still here.
  std::filesystem::path Use(const std::string& job, absl::Time now);
  void RemoveUnused(absl::Time now);

 private:
  struct Folder {
    std::filesystem::path path;
    absl::Time last_used;
  };

  std::map<std::string, Folder> folders_;
};

}  // namespace lockstep::daemon
