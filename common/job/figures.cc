#include "common/job/figures.h"

namespace lockstep {

std::optional<Figures> FiguresOf(const v1::Event& event) {
  const auto prefixed = [](int64_t step, const std::string& prefix, const auto& values) {
    Figures figures{.step = step};
    for (const auto& [name, value] : values) figures.values[prefix + name] = value;
    return figures;
  };
  switch (event.kind_case()) {
    case v1::Event::kStep: {
      Figures figures = prefixed(event.step().step(), "train/", event.step().metrics());
      figures.values["train/loss"] = event.step().loss();
      figures.values["lockstep/world_size"] = event.step().world_size();
      return figures;
    }
    case v1::Event::kSkipped:
      return Figures{event.skipped().step(), {{"lockstep/skipped", 1}}};
    case v1::Event::kEval:
      return prefixed(event.eval().step(), event.eval().name() + "/",
                      event.eval().scores().values());
    case v1::Event::kMetrics:
      return prefixed(event.metrics().step(), "", event.metrics().values());
    default:
      return std::nullopt;
  }
}

}  // namespace lockstep
