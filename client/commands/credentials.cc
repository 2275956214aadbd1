// Makes a folder of credentials for the coordinator and one for each role, and rotates their
// tokens.

#include <sys/stat.h>

#include <iostream>

#include <absl/algorithm/container.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <absl/strings/strip.h>
#include <nlohmann/json.hpp>

#include "client/cluster/certificates.h"
#include "client/commands/commands.h"
#include "client/output/json.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/tokens.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

constexpr char kCoordinator[] = "coordinator";

// Ends the line of a token that a rotation has replaced. Lines that were added by hand are left
// alone.
constexpr char kSuperseded[] = " # superseded";

// The coordinator learns each new token before anyone can show it.
absl::Status AddTokens(const fs::path& root, const std::string& old_lines) {
  const std::vector<Grant> made = MakeGrants();
  RETURN_IF_ERROR(
      WritePrivateFile(root / kCoordinator / kTokensFile, FormatGrants(made) + old_lines));
  for (const Grant& grant : made) {
    RETURN_IF_ERROR(CreateFolders(root / NameOf(grant.role)));
    RETURN_IF_ERROR(WritePrivateFile(root / NameOf(grant.role) / kTokenFile, grant.token));
  }
  return absl::OkStatus();
}

absl::StatusOr<std::vector<std::string>> ReadLines(const fs::path& root) {
  RETURN_IF_ERROR(ReadGrants(root / kCoordinator / kTokensFile).status());
  ASSIGN_OR_RETURN(const std::string text,
                   ReadFile(root / kCoordinator / kTokensFile, kMaxSettingsBytes));
  std::vector<std::string> lines = absl::StrSplit(absl::StripPrefix(text, "\xEF\xBB\xBF"), '\n');
  for (std::string& line : lines) absl::StripTrailingAsciiWhitespace(&line);
  return lines;
}

absl::StatusOr<std::string> Create(const fs::path& root, std::vector<std::string> hosts) {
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
  names.insert(names.begin(), kCoordinator);
  for (size_t i = 0; i < names.size(); ++i) {
    RETURN_IF_ERROR(CreateFolders(root / names[i]));
    RETURN_IF_ERROR(files[i].Write(root / names[i]));
  }
  RETURN_IF_ERROR(AddTokens(root, ""));
  return absl::StrCat("made coordinator, worker, operator and viewer in ", root.string(),
                      ", good for ", kCertificateYears,
                      " years; give each program its own folder with --credentials");
}

absl::StatusOr<std::string> Rotate(const fs::path& root) {
  ASSIGN_OR_RETURN(std::vector<std::string> lines, ReadLines(root));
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

absl::StatusOr<std::string> Retire(const fs::path& root) {
  ASSIGN_OR_RETURN(std::vector<std::string> lines, ReadLines(root));
  const size_t retired =
      std::erase_if(lines, [](const std::string& line) { return line.ends_with(kSuperseded); });
  RETURN_IF_ERROR(WritePrivateFile(root / kCoordinator / kTokensFile, absl::StrJoin(lines, "\n")));
  return absl::StrCat("retired ", retired, " tokens; hand out the coordinator's folder");
}

}  // namespace

absl::StatusOr<int> CredentialsCommand(const Arguments& arguments) {
  const fs::path root = arguments.output;
  if (root.empty()) return BadInput("the folder's name is empty");
  umask(077);
  const auto act = [&] {
    if (arguments.rotate) return Rotate(root);
    return arguments.retire ? Retire(root) : Create(root, arguments.hosts);
  };
  ASSIGN_OR_RETURN(const std::string done, act());
  nlohmann::ordered_json folders;
  for (const char* name : {kCoordinator, "worker", "operator", "viewer"})
    folders[name] = (root / name).string();
  std::cout << (arguments.json ? Dump(folders) : Printable(done)) << '\n';
  return 0;
}

}  // namespace lockstep::client
