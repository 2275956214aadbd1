// `lockstep export` writes a checkpoint's model as a .safetensors or .pt file.

#include <unistd.h>

#include <ranges>
#include <set>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "checkpoint/store.h"
#include "client/commands/checkpoint_source.h"
#include "client/commands/commands.h"
#include "client/output/json.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/protocol.h"
#include "common/os/files.h"
#include "common/os/process.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

struct ExportOptions {
  CheckpointSourceOptions source;
  std::string output;
  std::optional<int64_t> step;
  std::string tag;
  bool force = false;
  bool json = false;
};

absl::StatusOr<checkpoint::Checkpoint> ReadCheckpoint(const std::string& folder) {
  absl::StatusOr<checkpoint::Checkpoint> read = checkpoint::Read(folder);
  RETURN_IF_ERROR(WithContext(read.status(), "cannot read the checkpoint " + folder));
  return read;
}

// Reads the checkpoint that --step or --tag selects within the source's run, or by default within
// the latest run. Without those flags, it reads the one that the source names, or else the newest.
absl::StatusOr<checkpoint::Checkpoint> ReadChosen(const CheckpointSource& source,
                                                  const ExportOptions& options) {
  const bool chosen = options.step || !options.tag.empty();
  if (!source.checkpoint.empty() && (!chosen || !source.run))
    return ReadCheckpoint(source.checkpoint);
  std::optional<int64_t> run = source.run;
  const std::string& folder = source.folder;
  const checkpoint::Store store(folder);
  ASSIGN_OR_RETURN(auto entries, store.List());
  if (entries.empty()) {
    return absl::NotFoundError(folder + " holds no committed checkpoint");
  }
  if (!run) run = entries.back().name.run;
  if (!chosen) {
    ASSIGN_OR_RETURN(checkpoint::Store::Newest newest, store.ReadNewest(*run));
    for (const std::string& warning : newest.warnings) {
      std::cerr << "lockstep: warning: " << Printable(warning) << '\n';
    }
    return std::move(newest.checkpoint);
  }
  std::vector<int64_t> steps;
  std::set<std::string> tags;
  for (const checkpoint::Store::Entry& entry : std::views::reverse(entries)) {
    if (entry.name.run != *run) continue;
    if (entry.manifest.ok()) {
      tags.insert(entry.manifest->tags.begin(), entry.manifest->tags.end());
    } else if (!options.step) {
      std::cerr << "lockstep: warning: the tags of " << Printable(entry.name.ToString())
                << " cannot be read: " << Printable(entry.manifest.status().message()) << '\n';
    }
    if (entry.name.step == options.step || tags.contains(options.tag)) {
      return ReadCheckpoint(store.PathOf(entry.name));
    }
    steps.push_back(entry.name.step);
  }
  if (options.step) {
    return absl::NotFoundError(absl::StrCat(folder, " has no checkpoint of step ", *options.step,
                                            "; choose from ", absl::StrJoin(steps, ", ")));
  }
  return absl::NotFoundError(
      absl::StrCat(folder, " has no checkpoint tagged '", options.tag, "'; ",
                   tags.empty() ? "none has a tag" : "choose from " + absl::StrJoin(tags, ", ")));
}

// Has the built-in trainer convert the model, as only libtorch writes .pt files and this program
// does not link it.
absl::Status WritePt(const checkpoint::Checkpoint& saved, const std::string& part,
                     const fs::path& output) {
  std::string safetensors = checkpoint::Within(saved.path, checkpoint::FileOf(part));
  const std::string copy = output.string() + ".safetensors";
  const absl::Cleanup tidy_up = [&] { unlink(copy.c_str()); };
  if (IsS3(saved.path)) {
    RETURN_IF_ERROR(WriteFile(copy, saved.files.at(checkpoint::FileOf(part)).bytes));
    safetensors = copy;
  }
  return WithContext(
      RunToEnd({SiblingProgram(kBuiltinTrainer), "export", safetensors, output}).status(),
      "cannot write a .pt file");
}

// A safetensors file holds tied tensors once, as `save_model` writes and `load_model` expects it.
absl::Status WriteSafetensors(const checkpoint::Checkpoint& saved, const std::string& part,
                              const fs::path& output) {
  const checkpoint::Ties& ties = saved.manifest.ties;
  if (ties.empty()) return WriteFile(output, saved.files.at(checkpoint::FileOf(part)).bytes);
  std::vector<checkpoint::TensorView> tensors = saved.parts.at(part);
  std::erase_if(tensors, [&](const auto& tensor) { return ties.contains(tensor.name); });
  return WriteFile(output, [&](ByteSink sink) {
    RETURN_IF_ERROR(sink(checkpoint::EncodeHeader(tensors, ties)));
    for (const checkpoint::TensorView& tensor : tensors) RETURN_IF_ERROR(sink(tensor.bytes));
    return absl::OkStatus();
  });
}

bool IsPt(const fs::path& file) { return file.extension() == ".pt" || file.extension() == ".pth"; }

// Has `write` fill a temporary file and then renames it, so that `file` appears whole or not at
// all.
absl::Status WriteAtomically(const fs::path& file,
                             absl::FunctionRef<absl::Status(const fs::path&)> write) {
  RETURN_IF_ERROR(CreateFolders(file.parent_path()));
  const fs::path partial = absl::StrCat(file.string(), ".", RandomToken(), ".part");
  const absl::Cleanup tidy_up = [&] { unlink(partial.c_str()); };
  RETURN_IF_ERROR(write(partial));
  return rename(partial.c_str(), file.c_str()) == 0 ? absl::OkStatus() : FileError("create", file);
}

absl::StatusOr<int> ExportCommand(const ExportOptions& options, const GlobalOptions& global) {
  fs::path output = options.output;
  std::error_code ignored;
  const bool to_folder = !output.has_extension() || fs::is_directory(output, ignored);
  if (!to_folder && !IsPt(output) && output.extension() != ".safetensors") {
    return BadInput("cannot tell the format of ", options.output,
                    "; end its name in .safetensors or .pt, or in a slash for a folder");
  }
  ASSIGN_OR_RETURN(const CheckpointSource source,
                   FindCheckpoints(options.source, global.connection));
  ASSIGN_OR_RETURN(const checkpoint::Checkpoint saved, ReadChosen(source, options));
  if (output.empty()) {
    output = "model-" + (options.tag.empty() ? absl::StrCat(saved.manifest.step) : options.tag);
  }

  const std::string tagged = checkpoint::TaggedModelPart(options.tag);
  const std::string part = saved.parts.contains(tagged) ? tagged : checkpoint::kModelPart;
  const fs::path model = to_folder ? output / checkpoint::kModelFile : output;
  std::map<fs::path, std::string_view> files{
      {model, saved.files.at(checkpoint::FileOf(part)).bytes}};
  if (to_folder) {
    for (const auto& [name, bytes] : saved.extras) files.emplace(output / name, bytes);
  }
  for (const auto& [file, bytes] : files) {
    if (!options.force && fs::exists(file, ignored)) {
      return absl::AlreadyExistsError(
          file.string() + " exists; choose another name, or pass --force to replace it");
    }
  }
  for (const auto& [file, bytes] : files) {
    RETURN_IF_ERROR(WriteAtomically(file, [&](const fs::path& partial) {
      if (file != model) return WriteFile(partial, bytes);
      return IsPt(file) ? WritePt(saved, part, partial) : WriteSafetensors(saved, part, partial);
    }));
  }
  if (options.json) {
    nlohmann::ordered_json report{
        {"step", saved.manifest.step}, {"checkpoint", saved.path}, {"model", model.string()}};
    for (const auto& [file, bytes] : files) report["files"].push_back(file.string());
    std::cout << DumpJson(report) << '\n';
    return 0;
  }
  std::cout << "wrote the model of step " << saved.manifest.step << " to "
            << Printable(model.string()) << '\n';
  if (!saved.extras.empty()) {
    std::cout << (to_folder ? "and beside it " : "export to a folder to also get ")
              << Printable(absl::StrJoin(std::views::keys(saved.extras), ", ")) << '\n';
  }
  return 0;
}

}  // namespace

void AddExportCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("export", "Write out a checkpoint's model", ExportCommand);
  AddCheckpointSourceFlags(app, options.source);
  AddJsonFlag(app, options.json);
  app.add_option("output,-o,--output", options.output,
                 "A .safetensors or .pt file; or a folder, which also gets the checkpoint's "
                 "extra files. Default: a folder named after the tag or step");
  CLI::Option* step =
      app.add_option("--step", options.step, "The checkpoint of this step; default: the newest");
  app.add_option("--tag", options.tag, "The newest checkpoint with this tag")->excludes(step);
  app.add_flag("--force", options.force, "Replace the output if it exists");
}

}  // namespace lockstep::client
