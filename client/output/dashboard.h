#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/v1/event.pb.h"

namespace lockstep::client {

// What `watch` shows above its progress bar: the whole loss curve, and which node has which ranks.
class Dashboard {
 public:
  void Follow(const v1::Event& event);
  // None is wider than `columns`.
  std::vector<std::string> Lines(int columns) const;

 private:
  // A sum over consecutive steps.
  struct Point {
    int64_t last_step;
    int64_t steps;
    double loss;
  };

  void AddStep(const v1::StepEvent& step);
  std::vector<std::string> Curve(int columns) const;
  std::string Ranks() const;

  std::vector<Point> points_;
  int64_t steps_per_point_ = 1;
  v1::GenerationEvent generation_;
};

}  // namespace lockstep::client
