// The Python bindings: jaxcoll._core.
#include <nanobind/nanobind.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "control/history.h"
#include "control/interrupt.h"
#include "control/mesh/meetings.h"
#include "core/library.h"
#include "core/log.h"
#include "ffi/targets.h"

namespace jaxcoll {
namespace {

namespace nb = nanobind;

nb::list Targets() {
  nb::list targets;
  for (const ffi::Target& target : ffi::MeshTargets()) {
    nb::dict handlers, state;
    for (const auto& [stage, handler] : target.handlers) {
      handlers[stage.c_str()] = nb::capsule(handler);
    }
    state["type_id"] = nb::capsule(target.state_type_id);
    state["type_info"] = nb::capsule(target.state_type_info);
    targets.append(nb::make_tuple(target.name, target.platform, handlers, state));
  }
  return targets;
}

nb::list HistoryEntries() {
  constexpr const char* kStates[] = {"waiting", "done", "failed"};
  nb::list entries;
  for (const std::shared_ptr<History>& history : History::All()) {
    for (const History::Entry& entry : history->Entries()) {
      const std::chrono::duration<double> started = entry.started.time_since_epoch();
      entries.append(nb::make_tuple(history->group(), entry.number, entry.label->description,
                                    entry.label->source, kStates[static_cast<int>(entry.state)],
                                    started.count()));
    }
  }
  return entries;
}

}  // namespace

NB_MODULE(_core, module) {
  module.attr("BUILT_WITH_JAXLIB") = JAXCOLL_JAXLIB_VERSION;
  module.def("targets", Targets);
  module.def("history", HistoryEntries);
  module.def("take_failures", TakeFailures);
  module.def("set_mesh_timeout", SetMeshTimeout);
  module.def("set_log_pipe", SetLogPipe);
  module.def("set_library_paths", SetLibraryPaths);
  module.def("watch_interrupts", WatchInterrupts);
}

}  // namespace jaxcoll
