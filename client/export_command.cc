#include <unistd.h>

#include <iostream>
#include <ranges>
#include <set>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/ascii.h>
#include <absl/strings/str_join.h>

#include "checkpoint/store.h"
#include "client/client.h"
#include "client/commands.h"
#include "client/job_file.h"
#include "common/process.h"
#include "common/protocol.h"
#include "common/status.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

// The job's checkpoint folder, given as itself, by a job file, or by a job's id or name.
absl::StatusOr<fs::path> FindFolder(const Arguments& arguments) {
  std::error_code ignored;
  if (fs::is_directory(arguments.job, ignored)) return arguments.job;
  const fs::path source = arguments.job;
  if (fs::exists(source, ignored) || source.extension() == ".yaml" ||
      source.extension() == ".yml") {
    ASSIGN_OR_RETURN(const v1::JobSpec spec, LoadJob(arguments, Destination::kHere));
    return spec.checkpoint().dir();
  }
  if (source.has_parent_path()) {
    return absl::NotFoundError(arguments.job +
                               " does not exist; give a job, a job file or a checkpoint folder");
  }
  ASSIGN_OR_RETURN(const auto client, Client::Open(arguments.coordinator));
  const auto status = client->Status(arguments.job);
  RETURN_IF_ERROR(WithContext(status.status(), arguments.job + " is no file or folder"));
  if (status->jobs().empty() || !status->jobs(0).has_checkpoint()) {
    return absl::NotFoundError("the job " + arguments.job + " has no checkpoint yet");
  }
  // Another job may since have used the same folder, so this job's own is named exactly.
  return status->jobs(0).checkpoint();
}

absl::StatusOr<checkpoint::Checkpoint> ReadNamed(const fs::path& folder) {
  absl::StatusOr<checkpoint::Checkpoint> read = checkpoint::Read(folder);
  RETURN_IF_ERROR(WithContext(read.status(), "cannot read the checkpoint " + folder.string()));
  return read;
}

absl::StatusOr<checkpoint::Checkpoint> ReadChosen(fs::path folder, const Arguments& arguments) {
  const bool chosen = arguments.step || !arguments.tag.empty();
  std::optional<int64_t> run;
  if (checkpoint::IsMarked(folder)) {
    std::error_code ignored;
    const fs::path own = fs::canonical(folder, ignored);
    const auto name = checkpoint::FolderName::Parse(own.filename().string());
    if (!chosen || !name) return ReadNamed(folder);
    run = name->run;
    folder = own.parent_path();
  }
  const checkpoint::Store store(folder);
  ASSIGN_OR_RETURN(auto entries, store.List());
  if (entries.empty()) {
    return absl::NotFoundError(folder.string() + " holds no committed checkpoint");
  }
  if (!run) run = entries.back().name.run;
  if (!chosen) {
    ASSIGN_OR_RETURN(checkpoint::Store::Newest newest, store.ReadNewest(*run));
    for (const std::string& warning : newest.warnings) {
      std::cerr << "lockstep: warning: " << warning << '\n';
    }
    return std::move(newest.checkpoint);
  }
  std::vector<int64_t> steps;
  std::set<std::string> tags;
  for (const checkpoint::Store::Entry& entry : std::views::reverse(entries)) {
    if (entry.name.run != *run) continue;
    if (entry.manifest.ok()) {
      tags.insert(entry.manifest->tags.begin(), entry.manifest->tags.end());
    } else if (!arguments.step) {
      std::cerr << "lockstep: warning: the tags of " << entry.name.ToString()
                << " cannot be read: " << entry.manifest.status().message() << '\n';
    }
    if (entry.name.step == arguments.step || tags.contains(arguments.tag)) {
      return ReadNamed(folder / entry.name.ToString());
    }
    steps.push_back(entry.name.step);
  }
  if (arguments.step) {
    return absl::NotFoundError(absl::StrCat(folder.string(), " has no checkpoint of step ",
                                            *arguments.step, "; choose from ",
                                            absl::StrJoin(steps, ", ")));
  }
  return absl::NotFoundError(
      absl::StrCat(folder.string(), " has no checkpoint tagged '", arguments.tag, "'; ",
                   tags.empty() ? "none has a tag" : "choose from " + absl::StrJoin(tags, ", ")));
}

// Only the trainer links libtorch, which knows that format.
absl::Status WritePt(const fs::path& safetensors, const fs::path& output) {
  ASSIGN_OR_RETURN(
      Process trainer,
      Process::Start({.command = {SiblingProgram(kBuiltinTrainer), "export", safetensors, output},
                      .capture_stderr = true}));
  std::string complaint;
  const int pipe = trainer.err().get();
  for (char byte = 0; AwaitReadable(pipe, absl::InfiniteDuration()) && read(pipe, &byte, 1) == 1;) {
    complaint += byte;
  }
  if (trainer.Wait(absl::InfiniteDuration())->clean()) return absl::OkStatus();
  return absl::InternalError(
      absl::StrCat("cannot write a .pt file: ", absl::StripAsciiWhitespace(complaint)));
}

bool IsPt(const fs::path& file) { return file.extension() == ".pt" || file.extension() == ".pth"; }

// The file appears whole or not at all.
absl::Status Publish(const fs::path& file, absl::FunctionRef<absl::Status(const fs::path&)> write) {
  RETURN_IF_ERROR(CreateFolders(file.parent_path()));
  const fs::path partial = absl::StrCat(file.string(), ".", RandomToken(), ".part");
  const absl::Cleanup tidy_up = [&] { unlink(partial.c_str()); };
  RETURN_IF_ERROR(write(partial));
  return rename(partial.c_str(), file.c_str()) == 0 ? absl::OkStatus() : FileError("create", file);
}

}  // namespace

absl::StatusOr<int> ExportCommand(const Arguments& arguments) {
  fs::path output = arguments.output;
  std::error_code ignored;
  const bool to_folder = !output.has_extension() || fs::is_directory(output, ignored);
  if (!to_folder && !IsPt(output) && output.extension() != ".safetensors") {
    return BadInput("cannot tell the format of ", arguments.output,
                    "; end its name in .safetensors or .pt, or in a slash for a folder");
  }
  ASSIGN_OR_RETURN(const fs::path folder, FindFolder(arguments));
  ASSIGN_OR_RETURN(const checkpoint::Checkpoint saved, ReadChosen(folder, arguments));
  if (output.empty()) {
    output = "model-" + (arguments.tag.empty() ? absl::StrCat(saved.manifest.step) : arguments.tag);
  }

  const fs::path model = to_folder ? output / checkpoint::kModelFile : output;
  std::map<fs::path, std::string_view> files{
      {model, saved.files.at(checkpoint::kModelFile).bytes()}};
  if (to_folder) {
    for (const auto& [name, bytes] : saved.extras) files.emplace(output / name, bytes);
  }
  for (const auto& [file, bytes] : files) {
    if (!arguments.force && fs::exists(file, ignored)) {
      return absl::AlreadyExistsError(
          file.string() + " exists; choose another name, or pass --force to replace it");
    }
  }
  for (const auto& [file, bytes] : files) {
    RETURN_IF_ERROR(Publish(file, [&](const fs::path& partial) {
      return file == model && IsPt(file) ? WritePt(saved.path / checkpoint::kModelFile, partial)
                                         : WriteFile(partial, bytes);
    }));
  }
  std::cout << "wrote the model of step " << saved.manifest.step << " to " << model.string()
            << '\n';
  if (!saved.extras.empty()) {
    std::cout << (to_folder ? "and beside it " : "export to a folder to also get ")
              << absl::StrJoin(std::views::keys(saved.extras), ", ") << '\n';
  }
  return 0;
}

}  // namespace lockstep::client
