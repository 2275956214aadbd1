// `lockstep credentials` makes a folder of credentials for the coordinator and one for each role,
// and rotates their tokens.

#include <sys/stat.h>

#include <absl/algorithm/container.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include "client/commands/commands.h"
#include "client/output/report.h"
#include "common/base/status.h"
#include "common/net/certificates.h"
#include "common/net/tokens.h"
#include "common/os/files.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

constexpr char kCoordinatorFolder[] = "coordinator";

// --rotate appends this mark to the line of each token that it replaces, and --retire removes the
// marked lines. Lines that were added by hand are left alone.
constexpr char kSuperseded[] = " # superseded";

struct CredentialsOptions {
  std::string folder;
  std::vector<std::string> hosts;
  bool rotate = false;
  bool retire = false;
  bool json = false;
};

// Makes a new token for each role. The coordinator's file is written first, so that it accepts each
// token before any program presents it.
absl::Status AddTokens(const fs::path& root, const std::string& old_lines) {
  const std::vector<Grant> made = MakeGrants();
  RETURN_IF_ERROR(
      WritePrivateFile(root / kCoordinatorFolder / kTokensFile, FormatGrants(made) + old_lines));
  for (const Grant& grant : made) {
    RETURN_IF_ERROR(CreateFolders(root / NameOf(grant.role)));
    RETURN_IF_ERROR(WritePrivateFile(root / NameOf(grant.role) / kTokenFile, grant.token));
  }
  return absl::OkStatus();
}

// Returns the lines of the coordinator's tokens file, or an error if the file is malformed.
absl::StatusOr<std::vector<std::string>> ReadTokenLines(const fs::path& root) {
  RETURN_IF_ERROR(ReadGrants(root / kCoordinatorFolder / kTokensFile).status());
  ASSIGN_OR_RETURN(const std::string text,
                   ReadFile(root / kCoordinatorFolder / kTokensFile, kMaxSettingsBytes));
  std::vector<std::string> lines = absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n');
  for (std::string& line : lines) absl::StripTrailingAsciiWhitespace(&line);
  return lines;
}

// This function and the next two return the line that tells the user what was done.
absl::StatusOr<std::string> CreateCredentials(const fs::path& root,
                                              std::vector<std::string> hosts) {
  if (std::error_code ignored; fs::exists(root, ignored) && !fs::is_empty(root, ignored)) {
    return absl::AlreadyExistsError(
        root.string() + " is not empty; choose another folder, or pass --rotate for new tokens");
  }
  if (hosts.empty())
    return BadInput("give --host for each name or address by which the coordinator is reached");
  hosts.insert(hosts.end(), {"localhost", "127.0.0.1"});
  std::vector<std::string> names;
  names.reserve(kListedRoles.size() + 1);
  for (const Role role : kListedRoles) names.emplace_back(NameOf(role));
  ASSIGN_OR_RETURN(const std::vector<TlsFiles> files, MakeCertificates(hosts, names));
  names.insert(names.begin(), kCoordinatorFolder);
  for (size_t i = 0; i < names.size(); ++i) {
    RETURN_IF_ERROR(CreateFolders(root / names[i]));
    RETURN_IF_ERROR(files[i].Write(root / names[i]));
  }
  RETURN_IF_ERROR(AddTokens(root, ""));
  return absl::StrCat("made coordinator, worker, operator and viewer in ", root.string(),
                      ", good for ", kCertificateYears,
                      " years; give each program its own folder with --credentials");
}

absl::StatusOr<std::string> RotateTokens(const fs::path& root) {
  ASSIGN_OR_RETURN(std::vector<std::string> lines, ReadTokenLines(root));
  for (const Role role : kListedRoles) {
    ASSIGN_OR_RETURN(const std::string text,
                     ReadFile(root / NameOf(role) / kTokenFile, kMaxSettingsBytes));
    const std::string_view token = absl::StripAsciiWhitespace(text);
    for (std::string& line : lines) {
      if (absl::c_linear_search(absl::StrSplit(line, absl::ByAnyChar(" \t")), token) &&
          !token.empty())
        line += kSuperseded;
    }
  }
  RETURN_IF_ERROR(AddTokens(root, absl::StrJoin(lines, "\n")));
  return "added a token for each role; hand out the coordinator's folder first, then the others, "
         "and then pass --retire";
}

absl::StatusOr<std::string> RetireTokens(const fs::path& root) {
  ASSIGN_OR_RETURN(std::vector<std::string> lines, ReadTokenLines(root));
  const size_t retired =
      std::erase_if(lines, [](const std::string& line) { return line.ends_with(kSuperseded); });
  RETURN_IF_ERROR(
      WritePrivateFile(root / kCoordinatorFolder / kTokensFile, absl::StrJoin(lines, "\n")));
  return absl::StrCat("retired ", retired, " tokens; hand out the coordinator's folder");
}

absl::StatusOr<int> CredentialsCommand(const CredentialsOptions& options,
                                       const GlobalOptions& /*global*/) {
  const fs::path root = options.folder;
  if (root.empty()) return BadInput("the folder's name is empty");
  umask(077);
  const auto act = [&] {
    if (options.rotate) return RotateTokens(root);
    return options.retire ? RetireTokens(root) : CreateCredentials(root, options.hosts);
  };
  ASSIGN_OR_RETURN(const std::string done, act());
  nlohmann::ordered_json folders;
  for (const char* name : {kCoordinatorFolder, "worker", "operator", "viewer"})
    folders[name] = (root / name).string();
  PrintResult(options.json, folders, done);
  return 0;
}

}  // namespace

void AddCredentialsCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("credentials", "Make a cluster's certificates and tokens, or rotate its tokens",
                   CredentialsCommand);
  app.add_option("folder", options.folder, "Where they are kept")->required();
  CLI::Option* host =
      app.add_option("--host", options.hosts,
                     "A name or address by which the coordinator is reached; may be repeated")
          ->allow_extra_args(false);
  CLI::Option* rotate =
      app.add_flag("--rotate", options.rotate, "Add a new token for each role")->excludes(host);
  app.add_flag("--retire", options.retire, "Remove the tokens that --rotate has replaced")
      ->excludes(host, rotate);
  AddJsonFlag(app, options.json);
}

}  // namespace lockstep::client
