#include "client/pack.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include <absl/strings/str_join.h>

#include "client/ignore_rules.h"
#include "common/code.h"
#include "common/files.h"
#include "common/status.h"
#include "common/text.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kOwnFile = ".lockstepignore";
constexpr char kUsualRules[] = ".git\n__pycache__/\n/checkpoints/";
constexpr char kWayOut[] =
    "; leave things out with .lockstepignore or code.ignore, or give a working_dir that the "
    "workers have";

absl::Status ReadError(const std::error_code& error, const fs::path& path) {
  return absl::ErrnoToStatus(error.value(), "cannot read " + ValidUtf8(path.string()));
}

// Finds what to ship, and only reads it once it is known to fit.
class Packer {
 public:
  explicit Packer(const v1::JobSpec& spec)
      : root_(spec.code().dir()),
        checkpoints_(spec.checkpoint().dir()),
        own_rules_(absl::StrJoin(spec.code().ignore(), "\n")) {}

  absl::Status Walk(const fs::path& folder, IgnoreRules rules) {
    for (const std::string_view file : {std::string_view(".gitignore"), kOwnFile}) {
      if (std::error_code ignored; !fs::exists(root_ / folder / file, ignored)) continue;
      ASSIGN_OR_RETURN(const std::string text, ReadFile(root_ / folder / file, kMaxSettingsBytes));
      // Each line of UTF-16 would end at its first character.
      if (text.find('\0') != std::string::npos)
        return BadInput(ValidUtf8((root_ / folder / file).string()), " is not UTF-8; save it so");
      rules.Add(text, folder.string());
      if (file == kOwnFile) binding_.Add(text, folder.string());
    }
    IgnoreRules all = rules;
    all.Add(own_rules_);
    std::error_code error;
    for (fs::directory_iterator entry(root_ / folder, error), end; !error && entry != end;
         entry.increment(error)) {
      const fs::path path = folder / entry->path().filename();
      const fs::file_status status = entry->symlink_status(error);
      const bool is_folder = fs::is_directory(status);
      if (error) return ReadError(error, entry->path());
      if (fs::is_other(status) || all.Ignores(path.string(), is_folder) ||
          (is_folder && IsNoCode(entry->path())))
        continue;
      paths_.insert(path);
      if (paths_.size() > kMaxCodeEntries) {
        return BadInput(ValidUtf8(root_.string()), " has more than ", kMaxCodeEntries,
                        " files to ship", kWayOut);
      }
      if (is_folder) RETURN_IF_ERROR(Walk(path, rules));
    }
    return error ? ReadError(error, root_ / folder) : absl::OkStatus();
  }

  // A command needs a file that it names, such as a program in a build folder that git ignores.
  void AddNamed(const std::string& word) {
    const fs::path path = fs::path(word).lexically_normal();
    std::error_code error;
    if (!IsInnerPath(path.string()) || !fs::is_regular_file(root_ / path, error) ||
        fs::canonical(root_ / path, error) != fs::canonical(root_, error) / path) {
      return;
    }
    IgnoreRules rules = binding_;
    rules.Add(own_rules_);
    std::vector<fs::path> parts;
    for (fs::path part = path; !part.empty(); part = part.parent_path()) {
      if (rules.Ignores(parts.emplace_back(part).string(), part != path)) return;
    }
    paths_.insert(parts.begin(), parts.end());
  }

  absl::Status CheckSize() const {
    size_t total = 0;
    std::map<fs::path, size_t> by_top;
    for (const fs::path& path : paths_) {
      std::error_code error;
      const bool is_file = fs::is_regular_file(fs::symlink_status(root_ / path, error));
      const size_t size = is_file ? fs::file_size(root_ / path, error) : 0;
      if (error) return ReadError(error, root_ / path);
      total += size + path.native().size();
      by_top[*path.begin()] += size;
    }
    if (total <= kMaxCodeBytes) return absl::OkStatus();
    const auto largest =
        std::ranges::max_element(by_top, {}, [](const auto& top) { return top.second; });
    return BadInput(ValidUtf8(root_.string()), " has ", total >> 20, " MiB to ship, ",
                    largest->second >> 20, " of them in ", ValidUtf8(largest->first.string()),
                    ", but the limit is ", kMaxCodeBytes >> 20, kWayOut);
  }

  absl::StatusOr<v1::Code> Read() const {
    v1::Code code;
    for (const fs::path& path : paths_) {
      v1::CodeEntry& entry = *code.add_entries();
      entry.set_path(path.string());
      const fs::path source = root_ / path;
      std::error_code error;
      const fs::file_status status = fs::symlink_status(source, error);
      if (fs::is_symlink(status)) {
        const fs::path target = fs::read_symlink(source, error);
        const fs::path within = (path.parent_path() / target).lexically_normal();
        // From the copy, a relative link out of the folder would lead nowhere.
        entry.set_target(within.string().starts_with("..")
                             ? (source.parent_path() / target).string()
                             : target.string());
      } else if (fs::is_regular_file(status)) {
        ASSIGN_OR_RETURN(*entry.mutable_contents(), ReadFile(source, kMaxCodeBytes));
        entry.set_executable((status.permissions() & fs::perms::owner_exec) != fs::perms::none);
      }
      if (error) return ReadError(error, source);
    }
    return code;
  }

 private:
  bool IsNoCode(const fs::path& folder) const {
    std::error_code ignored;
    return fs::equivalent(folder, checkpoints_, ignored) ||
           fs::exists(folder / "pyvenv.cfg", ignored) || fs::exists(folder / "conda-meta", ignored);
  }

  const fs::path root_;
  const fs::path checkpoints_;
  const std::string own_rules_;
  // Those of the .lockstepignore files.
  IgnoreRules binding_;
  // A folder sorts before its contents.
  std::set<fs::path> paths_;
};

}  // namespace

absl::StatusOr<v1::Code> PackCode(const v1::JobSpec& spec) {
  Packer packer(spec);
  IgnoreRules rules;
  rules.Add(kUsualRules);
  RETURN_IF_ERROR(packer.Walk("", rules));
  for (const auto* words : {&spec.command(), &spec.restart_args()}) {
    for (const std::string& word : *words) {
      packer.AddNamed(word);
      packer.AddNamed(word.substr(word.find('=') + 1));
    }
  }
  RETURN_IF_ERROR(packer.CheckSize());
  return packer.Read();
}

}  // namespace lockstep::client
