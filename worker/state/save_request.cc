#include "worker/state/save_request.h"

#include <algorithm>
#include <filesystem>

#include <absl/strings/ascii.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/strip.h>

#include "checkpoint/store.h"
#include "common/os/files.h"
#include "worker/runtime/failure.h"
#include "worker/state/tensors.h"

namespace lockstep::engine {
namespace {

constexpr char kTag[] = "tag/";
constexpr char kFile[] = "file/";
constexpr char kModelAt[] = "model/";
// This leaves room, within the 255 bytes of a file's name, for what an export adds.
constexpr size_t kLongestName = 200;

StateDict WithoutPrefix(std::string_view prefix, const StateDict& entries) {
  StateDict found;
  for (const auto& [key, tensor] : entries) {
    if (std::string_view name = key; absl::ConsumePrefix(&name, prefix))
      found.emplace(name, tensor);
  }
  return found;
}

}  // namespace

void SaveRequest::Add(const std::optional<std::string>& tag,
                      const std::map<std::string, std::string>& files, const Stateful& model) {
  const auto allowed = [](char c) {
    return absl::ascii_isalnum(c) || c == '_' || c == '-' || c == '.';
  };
  if (tag && (tag->empty() || tag->size() > kLongestName || !std::ranges::all_of(*tag, allowed))) {
    FailJob(absl::StrCat("a checkpoint cannot be tagged '", *tag, "'; use up to ", kLongestName,
                         " letters, digits, dots, hyphens and underscores"));
  }
  StateDict entries = entries_;
  entries[kTag + tag.value_or("")] = CopyOfBytes("");
  for (const auto& [name, bytes] : files) entries[kFile + name] = CopyOfBytes(bytes);
  for (const auto& [name, bytes] : WithoutPrefix(kFile, entries)) {
    const auto fail_job = [&](std::string_view why) {
      FailJob(absl::StrCat("a checkpoint cannot hold the file '", name, "': ", why));
    };
    if (!IsInnerPath(name) || name != ValidUtf8(name) || name.size() > kLongestName) {
      fail_job(absl::StrCat("give a relative name of up to ", kLongestName,
                            " bytes of UTF-8, without '..'"));
    }
    if (*std::filesystem::path(name).begin() == checkpoint::kModelFile) {
      fail_job("an export gives that name to the model");
    }
    const std::string as_folder = absl::StrCat(kFile, name, "/");
    if (const auto next = entries.lower_bound(as_folder);
        next != entries.end() && next->first.starts_with(as_folder)) {
      fail_job("another file has that name for its folder");
    }
  }
  if (tag) {
    const std::string prefix = absl::StrCat(kModelAt, *tag, "/");
    std::erase_if(entries, [&](const auto& entry) { return entry.first.starts_with(prefix); });
    for (const auto& [name, tensor] : model.state_dict()) {
      entries[prefix + name] = tensor.detach().to(c10::kCPU, /*non_blocking=*/false, /*copy=*/true);
    }
  }
  entries_ = std::move(entries);
}

std::set<std::string> SaveRequest::tags() const {
  std::set<std::string> tags;
  for (const auto& [name, nothing] : WithoutPrefix(kTag, entries_)) tags.insert(name);
  tags.erase("");
  return tags;
}

StateDict SaveRequest::files() const { return WithoutPrefix(kFile, entries_); }

StateDict SaveRequest::ModelAt(const std::string& tag) const {
  return WithoutPrefix(absl::StrCat(kModelAt, tag, "/"), entries_);
}

}  // namespace lockstep::engine
