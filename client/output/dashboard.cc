#include "client/output/dashboard.h"

#include <algorithm>
#include <array>
#include <cmath>

#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>

#include "common/base/text.h"

namespace lockstep::client {
namespace {

constexpr size_t kMostPoints = 1024;
constexpr int kRows = 5;
constexpr int kWidestCurve = 100;
constexpr int kAxisColumns = 16;
constexpr std::array kEighths{" ", "▁", "▂", "▃", "▄", "▅", "▆", "▇", "█"};

}  // namespace

void Dashboard::Update(const v1::Event& event) {
  if (event.has_generation()) generation_ = event.generation();
  if (event.has_step() && std::isfinite(event.step().loss())) AddStep(event.step());
  if (event.has_rollback())
    std::erase_if(points_,
                  [&](const Point& point) { return point.last_step > event.rollback().step(); });
  if (event.has_scheduling() && event.scheduling().action() != "shrunk") generation_.Clear();
}

void Dashboard::AddStep(const v1::StepEvent& step) {
  const auto merged = [](const Point& a, const Point& b) {
    return Point{b.last_step, a.steps + b.steps, a.loss + b.loss};
  };
  const Point point{step.step(), 1, step.loss()};
  if (!points_.empty() && points_.back().steps < steps_per_point_) {
    points_.back() = merged(points_.back(), point);
    return;
  }
  if (points_.size() == kMostPoints) {
    for (size_t i = 0; i < kMostPoints; i += 2) points_[i / 2] = merged(points_[i], points_[i + 1]);
    points_.resize(kMostPoints / 2);
    steps_per_point_ *= 2;
  }
  points_.push_back(point);
}

std::vector<std::string> Dashboard::Curve(int columns) const {
  const size_t width =
      std::min<size_t>(points_.size(), std::clamp(columns - kAxisColumns, 0, kWidestCurve));
  if (width < 2) return {};
  std::vector<double> means(width);
  for (size_t column = 0; column < width; ++column) {
    double steps = 0;
    for (size_t i = column * points_.size() / width; i < (column + 1) * points_.size() / width;
         ++i) {
      means[column] += points_[i].loss;
      steps += static_cast<double>(points_[i].steps);
    }
    means[column] /= steps;
  }
  const auto [low, high] = std::ranges::minmax(means);
  if (!std::isfinite(high - low)) return {};
  std::vector<std::string> lines;
  for (int row = kRows - 1; row >= 0; --row) {
    const bool labelled = row == 0 || row == kRows - 1;
    std::string& line = lines.emplace_back(
        absl::StrFormat("%-4s %9s ", row == kRows / 2 ? "loss" : "",
                        labelled ? absl::StrFormat("%.3g", row == 0 ? low : high) : ""));
    for (const double mean : means) {
      const double eighths = 1 + ((high > low ? (mean - low) / (high - low) : 0) * (8 * kRows - 1));
      line += kEighths.at(std::clamp(static_cast<int>(eighths) - (8 * row), 0, 8));
    }
  }
  return lines;
}

std::string Dashboard::Ranks() const {
  std::string text = "ranks";
  const auto& members = generation_.members();
  for (auto first = members.begin(); first != members.end();) {
    const auto end = std::find_if(first, members.end(), [&](const v1::Member& member) {
      return member.node() != first->node();
    });
    absl::StrAppend(&text, first == members.begin() ? " " : ", ", first->rank(),
                    end - first > 1 ? absl::StrCat("-", (end - 1)->rank()) : "", " on ",
                    Printable(first->node()));
    first = end;
  }
  return text;
}

std::vector<std::string> Dashboard::Lines(int columns) const {
  std::vector<std::string> lines = Curve(columns);
  if (generation_.members().empty() || columns < kAxisColumns) return lines;
  // No character takes more columns than bytes.
  const std::string ranks = Ranks();
  lines.push_back(std::ssize(ranks) < columns ? ranks : Clipped(ranks, columns - 6) + "...");
  return lines;
}

}  // namespace lockstep::client
