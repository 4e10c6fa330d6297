// The Python bindings: jaxcoll._core.
#include <nanobind/nanobind.h>
#include <nanobind/stl/optional.h>
#include <nanobind/stl/shared_ptr.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "control/history.h"
#include "control/interrupt.h"
#include "control/mesh/meetings.h"
#include "control/processes/rendezvous.h"
#include "core/library.h"
#include "core/log.h"
#include "cuda/compiler.h"
#include "ffi/targets.h"
#include "runtime/communicator.h"
#include "runtime/gpu_team.h"
#include "runtime/process_transport.h"
#include "runtime/span/site.h"
#include "transport/mpi/job.h"
#include "transport/nccl/api.h"

namespace jaxcoll {
namespace {

namespace nb = nanobind;

void RaiseIfError(const Status& status) {
  if (status.ok()) return;
  const nb::object error =
      nb::module_::import_("jaxcoll._failures").attr("parse")(status.ToString());
  PyErr_SetObject(error.type().ptr(), error.ptr());
  throw nb::python_error();
}

// Runs `body` without the GIL. It returns a Status or a Result, whose error is raised with its
// type.
template <typename Body>
auto Blocking(Body body) {
  auto outcome = [&] {
    nb::gil_scoped_release release;
    return Guarded(body);
  }();
  if constexpr (std::is_same_v<decltype(outcome), Status>) {
    RaiseIfError(outcome);
  } else {
    RaiseIfError(outcome.status());
    return std::move(*outcome);
  }
}

std::string ToString(const nb::bytes& bytes) { return {bytes.c_str(), bytes.size()}; }
nb::bytes ToBytes(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

nb::list ToList(const std::vector<std::string>& items) {
  nb::list list;
  for (const std::string& item : items) list.append(ToBytes(item));
  return list;
}

processes::Duration ToDuration(double seconds) {
  return processes::Duration(static_cast<int64_t>(std::clamp(seconds * 1e3, 1.0, 1e11)));
}

Status ToRefusal(const std::optional<std::string>& text) {
  return text ? Status(Code::kUsage, *text) : Status();
}

nb::list Targets() {
  nb::list targets;
  std::vector<ffi::Target> all = ffi::MeshTargets();
  std::ranges::move(ffi::CommunicatorTargets(), std::back_inserter(all));
  for (const ffi::Target& target : all) {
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
  GpuTeam::ReadTrails();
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

std::vector<std::string> Failures() {
  nb::gil_scoped_release release;
  Communicator::InspectAll();
  GpuTeam::TakeFaults(NoteFailure);
  return TakeFailures();
}

nb::bytes UniqueId(const std::optional<std::string>& host, bool reusable) {
  return ToBytes(Blocking([&] { return processes::MakeUniqueId(host, reusable); }));
}

Communicator::Handle JoinCommunicator(const nb::bytes& unique_id, int64_t size, int64_t rank,
                                      std::string name, bool gpu, int ordinal,
                                      uintptr_t device_memory, std::string transport, bool checks,
                                      double timeout, const std::optional<std::string>& refusal) {
  const RankSettings settings = {gpu, reinterpret_cast<const void*>(device_memory),
                                 std::move(transport), checks};
  const Communicator::Options options = {
      std::move(name), {gpu, ordinal}, {ToDuration(timeout)}, [settings](Peers& peers, int hosts) {
        return MakeProcessTransport(peers, hosts, settings);
      }};
  return Blocking([&, id = ToString(unique_id)]() -> Result<Communicator::Handle> {
    JAXCOLL_ASSIGN(processes::Ticket ticket,
                   processes::Join(id, size, rank, options.patience, ToRefusal(refusal)));
    return Communicator::Create(std::move(ticket), options);
  });
}

nb::list MpiAllgather(const nb::bytes& data, double timeout) {
  const auto start = std::chrono::steady_clock::now();
  const auto health = [&]() -> Status {
    if (Interrupted(start)) return {Code::kAborted, "init: interrupted."};
    if (std::chrono::steady_clock::now() - start < ToDuration(timeout)) return {};
    return {Code::kTimeout, "init: not all processes of the MPI job called it in time."};
  };
  return ToList(
      Blocking([&, bytes = ToString(data)] { return mpi::AllgatherWorld(bytes, health); }));
}

void BindCommunicator(nb::module_& module) {
  using Self = Communicator;
  using Text = const std::string&;
  const nb::call_guard<nb::gil_scoped_release> without_gil;
  nb::class_<Self>(module, "Communicator")
      .def_prop_ro("serial", &Self::serial)
      .def_prop_ro("rank", &Self::rank)
      .def_prop_ro("size", &Self::size)
      .def_prop_ro("transport", &Self::transport_name)
      .def_prop_ro("parent_ranks", &Self::parent_ranks)
      .def_prop_ro("ended", [](Self& self) { return !self.member().Ended().ok(); })
      .def("set_timeout",
           [](Self& self, double seconds) { self.member().SetTimeout(ToDuration(seconds)); })
      .def("barrier",
           [](Self& self, Text source) { Blocking([&] { return self.Barrier(source); }); })
      .def("share",
           [](Self& self, const nb::bytes& data, Text source) {
             return ToList(
                 Blocking([&, bytes = ToString(data)] { return self.Share(bytes, source); }));
           })
      .def(
          "split",
          [](Self& self, std::optional<int64_t> color, int64_t key, Text name, Text source,
             const std::optional<std::string>& refusal) {
            return Blocking(
                [&] { return self.Split(color, key, name, source, ToRefusal(refusal)); });
          },
          nb::arg().none(), nb::arg(), nb::arg(), nb::arg(), nb::arg().none())
      .def("shrink", [](Self& self) { return Blocking([&] { return self.Shrink(); }); })
      .def("abort", &Self::Abort, without_gil)
      .def(
          "close",
          [](Self& self, bool exiting) {
            self.Close(exiting ? processes::Departure::kExited : processes::Departure::kClosed);
          },
          without_gil);
  module.def("join", JoinCommunicator, nb::arg("unique_id"), nb::arg("size"), nb::arg("rank"),
             nb::kw_only(), nb::arg("name"), nb::arg("gpu") = false, nb::arg("ordinal") = 0,
             nb::arg("device_memory") = 0, nb::arg("transport") = "auto", nb::arg("checks") = true,
             nb::arg("timeout"), nb::arg("refusal") = nb::none());
  module.def("unique_id", UniqueId, nb::arg("host").none(), nb::arg("reusable"));
  module.def("machine_key", MachineKey);
  module.def("mpi_allgather", MpiAllgather);
}

// `join` returns a communicator's serial number, or an error as (code, message, ranks).
void SetMeshJoiner(nb::object join) {
  if (join.is_none()) return span::SetJoiner(nullptr);
  // The reference is never dropped, since the last user of the joiner may not hold the GIL.
  span::SetJoiner([join = join.release()](const span::GroupKey& key, int rank,
                                          const std::string& name) -> Result<Communicator::Handle> {
    const nb::gil_scoped_acquire gil;
    const nb::object outcome = join(key.gpu, key.devices, key.transport, key.checks, rank, name);
    if (nb::isinstance<nb::int_>(outcome)) return Communicator::Find(nb::cast<int64_t>(outcome));
    return Status(static_cast<Code>(nb::cast<int>(outcome[0])), nb::cast<std::string>(outcome[1]),
                  nb::cast<std::vector<int>>(outcome[2]));
  });
}

}  // namespace

NB_MODULE(_core, module) {
  // JAX's caches may hold a communicator until after the interpreter has ended.
  nb::set_leak_warnings(false);
  module.attr("BUILT_WITH_JAXLIB") = JAXCOLL_JAXLIB_VERSION;
  module.def("targets", Targets);
  module.def("history", HistoryEntries);
  module.def("take_failures", Failures);
  module.def("set_mesh_timeout", SetMeshTimeout);
  module.def("set_log_pipe", SetLogPipe);
  module.def("set_library_paths", SetLibraryPaths);
  module.def("watch_interrupts", WatchInterrupts);
  module.def("set_mesh_joiner", SetMeshJoiner, nb::arg().none());
  module.def("begin_program", span::BeginProgram);
  module.def("direct_serves", DirectServes);
  module.def("describe_nccl", [] { return Blocking(nccl::Load); });
  module.def("nccl_table", [] { return reinterpret_cast<uintptr_t>(&nccl::api()); });
  module.def("describe_nvrtc", [] { return Blocking(cuda::DescribeCompiler); });
  module.def("compile_kernels", [](const std::string& file, int architecture) {
    return ToBytes(*Blocking([&] { return cuda::Compile(file, architecture); }));
  });
  BindCommunicator(module);
}

}  // namespace jaxcoll
