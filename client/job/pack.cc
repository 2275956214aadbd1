#include "client/job/pack.h"

#include <algorithm>
#include <filesystem>
#include <map>
#include <set>

#include <absl/strings/str_join.h>

#include "client/job/git_ignore.h"
#include "client/job/ignore_rules.h"
#include "client/job/secrets.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/job/code.h"
#include "common/os/files.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kLockstepIgnoreFile = ".lockstepignore";
constexpr char kDefaultRules[] = ".git\n__pycache__/\n/checkpoints/";
constexpr char kTooLargeAdvice[] =
    "; leave things out with .lockstepignore or code.ignore, or give a working_dir that the "
    "workers have";

absl::Status ReadError(const std::error_code& error, const fs::path& path) {
  return absl::ErrnoToStatus(error.value(), "cannot read " + ValidUtf8(path.string()));
}

absl::Status NamedSecretError(const fs::path& path) {
  return BadInput("the command names ", path.string(),
                  ", which holds one of Lockstep's tokens or keys and is never shipped; take that "
                  "out of the file, or give an absolute path that the workers have");
}

// Lists the files to ship, and reads them only once they are known to fit. Paths are relative to
// code.dir.
class Packer {
 public:
  Packer(const v1::JobSpec& spec, const Credentials& own)
      : root_(spec.code().dir()),
        checkpoints_(spec.checkpoint().dir()),
        git_(root_),
        secrets_(own) {
    default_rules_.Add(kDefaultRules);
    job_rules_.Add(absl::StrJoin(spec.code().ignore(), "\n"));
  }

  // Lists what is not ignored in `folder` and below it.
  absl::Status Walk(const fs::path& folder) {
    RETURN_IF_ERROR(git_.Enter(folder));
    RETURN_IF_ERROR(file_rules_.AddFile(root_ / folder / kLockstepIgnoreFile, folder.string()));
    const size_t paths_before = paths_.size();
    const int secrets_before = secrets_found_;
    std::error_code error;
    for (fs::directory_iterator entry(root_ / folder, error), end; !error && entry != end;
         entry.increment(error)) {
      const fs::path path = folder / entry->path().filename();
      const fs::file_status status = entry->symlink_status(error);
      const bool is_folder = fs::is_directory(status);
      if (error) return ReadError(error, entry->path());
      if (fs::is_other(status) || Ignores(path, is_folder) ||
          (is_folder && IsCheckpointsOrEnvironment(entry->path())))
        continue;
      if (fs::is_regular_file(status) && secrets_.IsSecretFile(entry->path())) {
        ++secrets_found_;
        continue;
      }
      paths_.insert(path);
      if (paths_.size() > kMaxCodeEntries) {
        return BadInput(ValidUtf8(root_.string()), " has more than ", kMaxCodeEntries,
                        " files to ship", kTooLargeAdvice);
      }
      if (is_folder) RETURN_IF_ERROR(Walk(path));
    }
    // A folder that holds nothing but secrets is left out too.
    if (secrets_found_ > secrets_before && paths_.size() == paths_before) paths_.erase(folder);
    return error ? ReadError(error, root_ / folder) : absl::OkStatus();
  }

  // Lists the file that a word of the command names, if any, even if git ignores it: the command
  // needs it, as it does a program in a build folder. Only the user's own rules leave it out.
  absl::Status AddNamedFile(const std::string& word) {
    const fs::path path = fs::path(word).lexically_normal();
    std::error_code error;
    if (!IsInnerPath(path.string()) || !fs::is_regular_file(root_ / path, error) ||
        fs::canonical(root_ / path, error) != fs::canonical(root_, error) / path) {
      return absl::OkStatus();
    }
    std::vector<fs::path> parts;
    for (fs::path part = path; !part.empty(); part = part.parent_path()) {
      if (UserIgnores(parts.emplace_back(part), part != path).value_or(false))
        return absl::OkStatus();
    }
    if (secrets_.IsSecretFile(root_ / path)) return NamedSecretError(path);
    named_.insert(path);
    paths_.insert(parts.begin(), parts.end());
    return absl::OkStatus();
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
                    ", but the limit is ", kMaxCodeBytes >> 20, kTooLargeAdvice);
  }

  absl::StatusOr<PackedCode> Read() const {
    PackedCode packed;
    if (!git_.warning().empty()) packed.warnings.push_back(git_.warning());
    for (const fs::path& path : paths_) {
      v1::CodeEntry entry;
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
      if (!secrets_.ContainsSecret(entry.contents())) {
        *packed.code.add_entries() = std::move(entry);
      } else if (named_.contains(path)) {
        return NamedSecretError(path);
      } else {
        packed.warnings.push_back(path.string() +
                                  " holds one of Lockstep's tokens or keys, so it is not shipped");
      }
    }
    return packed;
  }

 private:
  // Returns the verdict of the job's code.ignore, or else of the .lockstepignore files, if either
  // has one.
  std::optional<bool> UserIgnores(const fs::path& path, bool is_folder) const {
    const std::optional<bool> by_job = job_rules_.Ignores(path.string(), is_folder);
    return by_job.has_value() ? by_job : file_rules_.Ignores(path.string(), is_folder);
  }

  bool Ignores(const fs::path& path, bool is_folder) const {
    return UserIgnores(path, is_folder)
        .value_or(default_rules_.Ignores(path.string(), is_folder).value_or(false) ||
                  git_.Ignores(path, is_folder));
  }

  bool IsCheckpointsOrEnvironment(const fs::path& folder) const {
    std::error_code ignored;
    return fs::equivalent(folder, checkpoints_, ignored) ||
           fs::exists(folder / "pyvenv.cfg", ignored) || fs::exists(folder / "conda-meta", ignored);
  }

  const fs::path root_;
  const fs::path checkpoints_;
  IgnoreRules default_rules_;
  GitIgnore git_;
  IgnoreRules file_rules_;
  IgnoreRules job_rules_;
  SecretDetector secrets_;
  int secrets_found_ = 0;
  // The command names these files.
  std::set<fs::path> named_;
  // These paths will be shipped. A folder sorts before its contents.
  std::set<fs::path> paths_;
};

}  // namespace

absl::StatusOr<PackedCode> PackCode(const v1::JobSpec& spec, const Credentials& own) {
  Packer packer(spec, own);
  RETURN_IF_ERROR(packer.Walk(""));
  for (const auto* words : {&spec.command(), &spec.restart_args()}) {
    for (const std::string& word : *words) {
      RETURN_IF_ERROR(packer.AddNamedFile(word));
      RETURN_IF_ERROR(packer.AddNamedFile(word.substr(word.find('=') + 1)));
    }
  }
  RETURN_IF_ERROR(packer.CheckSize());
  return packer.Read();
}

}  // namespace lockstep::client
