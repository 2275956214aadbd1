#include "client/commands/commands.h"

#include <absl/log/check.h>

namespace lockstep::client {

CLI::App& CommandSet::AddBound(const std::string& name, const std::string& description,
                               BoundFunction function) {
  functions_[name] = std::move(function);
  return *app_.add_subcommand(name, description)->group(heading_);
}

absl::StatusOr<int> CommandSet::RunSelected(const GlobalOptions& global) const {
  CHECK(!app_.get_subcommands().empty());
  return functions_.at(app_.get_subcommands()[0]->get_name())(global);
}

CLI::Option* AddJobArgument(CLI::App& app, std::string& job) {
  return app.add_option("job", job, "The job's id or name")->required();
}

void AddJsonFlag(CLI::App& app, bool& json, const std::string& effect) {
  app.add_flag("--json", json, effect + ", as JSON");
}

void AddTensorBoardFlag(CLI::App& app, std::string& folder) {
  app.add_option("--tensorboard", folder, "Also write TensorBoard's event files into this folder");
}

}  // namespace lockstep::client
