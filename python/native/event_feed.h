#pragma once

#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "common/job/figures.h"
#include "worker/rpc/coordinator_client.h"

namespace lockstep::python {

// Gives the job's events to the threads that feed its experiment trackers. It is thread-safe, and
// must not be used once its loop is closed.
class EventFeed {
 public:
  // An event, as far as a tracker cares. _native.pyi describes the fields.
  struct Event {
    int64_t seq = 0;
    double time = 0;
    int64_t step = 0;
    std::map<std::string, double> figures;
    bool rewinds = false;
  };

  explicit EventFeed(engine::CoordinatorClient& coordinator) : coordinator_(coordinator) {}

  static void Bind(pybind11::module_& module) {
    const pybind11::call_guard<pybind11::gil_scoped_release> released;
    pybind11::class_<Event>(module, "Event")
        .def_readonly("seq", &Event::seq)
        .def_readonly("time", &Event::time)
        .def_readonly("step", &Event::step)
        .def_readonly("figures", &Event::figures)
        .def_readonly("rewinds", &Event::rewinds);
    pybind11::class_<EventFeed>(module, "EventFeed")
        .def("job", [](EventFeed& self) { return self.coordinator_.job().str(); })
        .def(
            "leads", [](EventFeed& self) { return self.coordinator_.orders()->leads(); }, released)
        .def(
            "delivered", [](EventFeed& self) { return self.coordinator_.orders()->tracked_seq(); },
            released)
        .def("read", &EventFeed::Read, released)
        .def("acknowledge", &EventFeed::Acknowledge, released);
  }

 private:
  std::optional<std::vector<Event>> Read(int64_t since) {
    const absl::StatusOr<std::vector<v1::Event>> page = coordinator_.ReadEvents(since);
    if (!page.ok()) return std::nullopt;
    std::vector<Event> events;
    for (const v1::Event& event : *page) {
      Event& added = events.emplace_back(Event{.seq = event.seq(), .time = event.time()});
      if (std::optional<Figures> figures = FiguresOf(event)) {
        added.step = figures->step;
        added.figures = std::move(figures->values);
      } else if (event.has_rollback() || event.has_resumed()) {
        added.step = event.has_rollback() ? event.rollback().step() : event.resumed().step();
        added.rewinds = true;
      }
    }
    return events;
  }

  void Acknowledge(int64_t seq) {
    coordinator_.Update([&](v1::TrainerStatus& status) { status.set_tracked_seq(seq); });
  }

  engine::CoordinatorClient& coordinator_;
};

}  // namespace lockstep::python
