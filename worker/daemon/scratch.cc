#include "worker/daemon/scratch.h"

#include "common/files.h"
#include "common/protocol.h"

namespace lockstep::daemon {
namespace {

// Longer than the pause before a failed trainer is replaced.
constexpr absl::Duration kKeepUnused = absl::Minutes(5);

}  // namespace

Scratch::~Scratch() { RemoveUnused(absl::InfiniteFuture()); }

std::filesystem::path Scratch::Use(const std::string& job, absl::Time now) {
  Folder& folder = folders_[job];
  // Nobody else who can write there can guess the name.
  if (folder.path.empty()) folder.path = TemporaryRoot() / ("lockstep-" + RandomToken());
  folder.last_used = now;
  return folder.path;
}

void Scratch::RemoveUnused(absl::Time now) {
  std::erase_if(folders_, [&](const auto& entry) {
    if (now - entry.second.last_used < kKeepUnused) return false;
    std::error_code ignored;
    std::filesystem::remove_all(entry.second.path, ignored);
    return true;
  });
}

}  // namespace lockstep::daemon
