// `lockstep export` writes a checkpoint's model and optimizers in PyTorch's formats.

#include <unistd.h>

#include <functional>
#include <ranges>
#include <set>

#include <absl/cleanup/cleanup.h>
#include <absl/strings/match.h>
#include <absl/strings/str_join.h>
#include <nlohmann/json.hpp>

#include "checkpoint/store.h"
#include "client/commands/checkpoint_source.h"
#include "client/commands/commands.h"
#include "client/output/json.h"
#include "client/output/report.h"
#include "common/base/status.h"
#include "common/base/text.h"
#include "common/net/protocol.h"
#include "common/os/files.h"
#include "common/os/process.h"

namespace lockstep::client {
namespace {

namespace fs = std::filesystem;

constexpr char kEveryOptimizer[] = "*";
constexpr char kMainOptimizer[] = "optimizer";

struct ExportOptions {
  CheckpointSourceOptions source;
  std::string output;
  std::optional<int64_t> step;
  std::string tag;
  // This is empty, kEveryOptimizer, or the name that an optimizer was registered under.
  std::string optimizer;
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

// Has the built-in trainer convert a part, as only libtorch writes .pt files and this program does
// not link it. `command` is that program's command, with the arguments that follow the two files.
absl::Status WritePt(const checkpoint::Checkpoint& saved, const std::string& part,
                     const fs::path& output, std::vector<std::string> command) {
  std::string safetensors = checkpoint::Within(saved.path, checkpoint::FileOf(part));
  const std::string copy = output.string() + ".safetensors";
  const absl::Cleanup tidy_up = [&] { unlink(copy.c_str()); };
  if (IsS3(saved.path)) {
    RETURN_IF_ERROR(WriteFile(copy, saved.files.at(checkpoint::FileOf(part)).bytes));
    safetensors = copy;
  }
  command.insert(command.begin() + 1, {safetensors, output});
  command.insert(command.begin(), SiblingProgram(kBuiltinTrainer));
  const absl::StatusOr<std::string> warning = RunToEnd(std::move(command));
  if (warning.ok() && !warning->empty()) PrintWarning(*warning);
  return WithContext(warning.status(), absl::StrCat("cannot write the ", part, " as a .pt file"));
}

bool IsOfBuiltinTrainer(const checkpoint::Manifest& manifest) {
  return manifest.definition.contains("model.kind") && !manifest.definition.contains("command");
}

absl::Status WriteOptimizer(const checkpoint::Checkpoint& saved, const std::string& part,
                            const fs::path& output) {
  const checkpoint::Manifest& manifest = saved.manifest;
  if (!IsOfBuiltinTrainer(manifest)) return WritePt(saved, part, output, {"export-optimizer", ""});
  nlohmann::ordered_json job{{"step", manifest.step}};
  for (const auto& [key, value] : manifest.definition) {
    // A deep model's shapes would not fit into an argument.
    if (!key.starts_with("tensor ")) job["definition"][key] = value;
  }
  if (manifest.provenance) {
    job["total_steps"] = manifest.provenance->total_steps;
  } else if (manifest.closed) {
    job["total_steps"] = manifest.step;
  }
  return WritePt(saved, part, output, {"export-optimizer", DumpJson(job)});
}

// Returns the parts that --optimizer selects. Without a name, a file takes the Run's own optimizer.
absl::StatusOr<std::set<std::string>> ChooseOptimizers(const checkpoint::Checkpoint& saved,
                                                       const std::string& name, bool to_folder) {
  std::set<std::string> parts;
  if (name.empty()) return parts;
  if (IsOfBuiltinTrainer(saved.manifest) && saved.parts.contains(kMainOptimizer))
    parts.insert(kMainOptimizer);
  for (const auto& [part, tensors] : saved.parts) {
    // python/lockstep/_state/optimizer.py adds this entry to the state of every optimizer.
    if (std::ranges::any_of(tensors, [](const checkpoint::TensorView& tensor) {
          return tensor.name == "_structure" &&
                 absl::StrContains(tensor.bytes, R"(["group_members",["list")");
        })) {
      parts.insert(part);
    }
  }
  if (parts.empty()) {
    return BadInput(saved.path,
                    " is from a C++ program, whose checkpoints lack the optimizer's settings; read "
                    "the tensors from its optimizer.safetensors");
  }
  if (name == kEveryOptimizer && to_folder) return parts;
  const std::string chosen = name == kEveryOptimizer ? kMainOptimizer : name;
  if (parts.contains(chosen)) return std::set{chosen};
  return absl::NotFoundError(absl::StrCat(saved.path, " has no optimizer named '", chosen,
                                          "'; choose from ", absl::StrJoin(parts, ", ")));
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

// An Export says which file is to hold what.
struct Export {
  // `model` is empty if the one file is for an optimizer.
  fs::path model;
  std::map<std::string, fs::path> optimizers;
  std::map<fs::path, std::function<absl::Status(const fs::path&)>> writers;
};

absl::StatusOr<Export> PlanExport(const checkpoint::Checkpoint& saved, const ExportOptions& options,
                                  const fs::path& output, bool to_folder) {
  Export plan;
  ASSIGN_OR_RETURN(const std::set<std::string> optimizers,
                   ChooseOptimizers(saved, options.optimizer, to_folder));
  const std::string tagged = checkpoint::TaggedModelPart(options.tag);
  if (saved.parts.contains(tagged) && !optimizers.empty()) {
    PrintWarning(absl::StrCat("the model changed between the call of save() and the end of step ",
                              saved.manifest.step,
                              ", but the optimizer is as that step left it; "
                              "--step ",
                              saved.manifest.step, " gives the model that goes with it"));
  }
  if (to_folder || optimizers.empty()) {
    const std::string part = saved.parts.contains(tagged) ? tagged : checkpoint::kModelPart;
    plan.model = to_folder ? output / checkpoint::kModelFile : output;
    plan.writers[plan.model] = [&saved, part, as_pt = IsPt(plan.model)](const fs::path& file) {
      return as_pt ? WritePt(saved, part, file, {"export"}) : WriteSafetensors(saved, part, file);
    };
  }
  for (const auto& [name, bytes] : to_folder ? saved.extras : checkpoint::Extras()) {
    plan.writers.emplace(output / name,
                         [bytes](const fs::path& file) { return WriteFile(file, bytes); });
  }
  for (const std::string& part : optimizers) {
    const fs::path& path = plan.optimizers[part] = to_folder ? output / (part + ".pt") : output;
    const auto write = [&saved, part](const fs::path& file) {
      return WriteOptimizer(saved, part, file);
    };
    if (!plan.writers.emplace(path, write).second) {
      return BadInput("the program has saved a file of its own as ", part,
                      ".pt; export the optimizer to a .pt file instead of a folder");
    }
  }
  return plan;
}

void ReportExport(const checkpoint::Checkpoint& saved, const Export& plan, bool to_folder,
                  bool json) {
  if (json) {
    nlohmann::ordered_json report{{"step", saved.manifest.step}, {"checkpoint", saved.path}};
    if (!plan.model.empty()) report["model"] = plan.model.string();
    for (const auto& [name, file] : plan.optimizers) report["optimizers"][name] = file.string();
    for (const auto& [file, write] : plan.writers) report["files"].push_back(file.string());
    std::cout << DumpJson(report) << '\n';
    return;
  }
  const auto say_written = [&](const std::string& what, const fs::path& file) {
    std::cout << "wrote " << Printable(what) << " of step " << saved.manifest.step << " to "
              << Printable(file.string()) << '\n';
  };
  if (!plan.model.empty()) say_written("the model", plan.model);
  if (!plan.model.empty() && !saved.extras.empty()) {
    std::cout << (to_folder ? "and beside it " : "export to a folder to also get ")
              << Printable(absl::StrJoin(std::views::keys(saved.extras), ", ")) << '\n';
  }
  for (const auto& [name, file] : plan.optimizers)
    say_written(name == kMainOptimizer ? "the optimizer" : "the optimizer " + name, file);
}

absl::StatusOr<int> ExportCommand(const ExportOptions& options, const GlobalOptions& global) {
  fs::path output = options.output;
  std::error_code ignored;
  const bool to_folder = !output.has_extension() || fs::is_directory(output, ignored);
  if (!to_folder && !IsPt(output) && !options.optimizer.empty()) {
    return BadInput("torch.optim cannot load ", options.output,
                    "; end its name in .pt, or in a slash for a folder");
  }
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
  ASSIGN_OR_RETURN(const Export plan, PlanExport(saved, options, output, to_folder));
  for (const auto& [file, write] : plan.writers) {
    if (!options.force && fs::exists(file, ignored)) {
      return absl::AlreadyExistsError(
          file.string() + " exists; choose another name, or pass --force to replace it");
    }
  }
  for (const auto& [file, write] : plan.writers) RETURN_IF_ERROR(WriteAtomically(file, write));
  ReportExport(saved, plan, to_folder, options.json);
  return 0;
}

}  // namespace

void AddExportCommand(CommandSet& commands) {
  const auto [app, options] =
      commands.Add("export", "Write out a checkpoint's model or optimizer", ExportCommand);
  AddCheckpointSourceFlags(app, options.source);
  AddJsonFlag(app, options.json);
  app.add_option("output,-o,--output", options.output,
                 "A .safetensors or .pt file; or a folder, which also gets the checkpoint's "
                 "extra files. Default: a folder named after the tag or step");
  CLI::Option* step =
      app.add_option("--step", options.step, "The checkpoint of this step; default: the newest");
  app.add_option("--tag", options.tag, "The newest checkpoint with this tag")->excludes(step);
  app.add_flag(absl::StrCat("--optimizer{", kEveryOptimizer, "}"), options.optimizer,
               "Write the state that torch.optim loads: into a folder beside the model, or into a "
               ".pt file in its place. --optimizer=NAME takes a registered one");
  app.add_flag("--force", options.force, "Replace the output if it exists");
}

}  // namespace lockstep::client
