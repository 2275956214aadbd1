#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "lockstep/v1/event.pb.h"

// What `lockstep watch` shows above its progress bar.
namespace lockstep::client {

// Draws a job's whole loss curve, in bounded memory, and says which node has which ranks. It is not
// thread-safe.
class Dashboard {
 public:
  // Call this with each of the job's events, in order.
  void Update(const v1::Event& event);
  // Returns the lines to draw, none of which is wider than `columns`.
  std::vector<std::string> Lines(int columns) const;

 private:
  // A point sums the loss of consecutive steps. Neighbours are merged as the job grows longer.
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
