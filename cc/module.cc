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
#include "core/wire.h"
#include "cuda/compiler.h"
#include "ffi/sources.h"
#include "ffi/targets.h"
#include "python/interpreter.h"
#include "runtime/communicator.h"
#include "runtime/cpu/device.h"
#include "runtime/cpu/program.h"
#include "runtime/gpu/choice.h"
#include "runtime/gpu/run.h"
#include "runtime/gpu/site.h"
#include "runtime/gpu/transport.h"
#include "runtime/process_transport.h"
#include "runtime/world.h"
#include "transport/mpi/job.h"
#include "transport/nccl/api.h"

namespace jaxcoll {
namespace {

namespace nb = nanobind;
using processes::ToDuration;

void RaiseIfError(const Status& status) {
  if (status.ok()) return;
  const nb::object error = nb::module_::import_("jaxcoll._runtime.failures")
                               .attr("from_core")(static_cast<int>(status.code()), status.message(),
                                                  status.ranks(), status.ToString());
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

Status ToRefusal(const std::optional<std::string>& text) {
  return text ? Status(Code::kUsage, *text) : Status();
}

nb::list Targets() {
  nb::list targets;
  std::vector<ffi::Target> all = ffi::GpuTargets();
  std::ranges::move(ffi::CpuMeshTargets(), std::back_inserter(all));
  all.push_back(ffi::CpuCommunicatorTarget());
  for (const ffi::Target& target : all) {
    nb::dict handlers;
    nb::list states;
    for (const auto& [stage, handler] : target.handlers) {
      handlers[stage.c_str()] = nb::capsule(handler);
    }
    for (const auto& [id, info] : target.states) {
      nb::dict state;
      state["type_id"] = nb::capsule(id);
      state["type_info"] = nb::capsule(info);
      states.append(state);
    }
    targets.append(nb::make_tuple(target.name, target.platform, handlers, states));
  }
  return targets;
}

nb::list HistoryEntries() {
  constexpr const char* kStates[] = {"waiting", "done", "failed"};
  Blocking([] { return Communicator::InspectAll(), Status(); });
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

nb::bytes UniqueId(const std::optional<std::string>& host, bool reusable) {
  return ToBytes(Blocking([&] { return processes::MakeUniqueId(host, reusable); }));
}

Communicator::Handle Join(const nb::bytes& unique_id, int64_t size, int64_t rank,
                          const Team::Options& options, const Status& refusal) {
  return Blocking([&, id = ToString(unique_id)]() -> Result<Communicator::Handle> {
    JAXCOLL_ASSIGN(processes::Ticket ticket,
                   processes::Join(id, size, rank, options.patience, refusal));
    return Communicator::Create(std::move(ticket), options);
  });
}

Communicator::Handle JoinCommunicator(const nb::bytes& unique_id, int64_t size, int64_t rank,
                                      std::string name, bool gpu, int ordinal,
                                      uintptr_t device_memory, std::string transport, bool checks,
                                      double timeout, const std::optional<std::string>& refusal) {
  const RankSettings settings = {gpu, reinterpret_cast<const void*>(device_memory),
                                 std::move(transport), checks};
  const auto make_transport = [settings](Peers& peers, int hosts, History& history) {
    return MakeProcessTransport(peers, hosts, history, settings);
  };
  return Join(unique_id, size, rank,
              {std::move(name), {gpu, ordinal}, {ToDuration(timeout)}, make_transport},
              ToRefusal(refusal));
}

// CPU devices have no `device_memory`.
Communicator::Handle JoinWorld(const nb::bytes& unique_id, int64_t size, int64_t rank,
                               uintptr_t device_memory) {
  const auto* const memory = reinterpret_cast<const void*>(device_memory);
  const auto options = memory ? gpu::WorldOptions(memory, nullptr) : cpu::WorldOptions();
  return Join(unique_id, size, rank, options, {});
}

nb::list MpiAllgather(const nb::bytes& data, double timeout) {
  Deadline deadline;
  const auto health = [&]() -> Status {
    const Deadline::Due due = deadline.Check(ToDuration(timeout));
    if (due == Deadline::Due::kInterrupt) return {Code::kAborted, "init: interrupted."};
    if (due != Deadline::Due::kTimeout) return {};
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
      .def_prop_ro(
          "host",
          [](Self& self) { return self.member().roster().contact(self.rank()).address.host(); })
      .def("set_timeout",
           [](Self& self, double seconds) { self.member().SetTimeout(ToDuration(seconds)); })
      .def("barrier", [](Self& self, Text source, uint64_t line,
                         Text name) { Blocking([&] { return self.Barrier(source, line, name); }); })
      .def("resync",
           [](Self& self, int64_t step, Text source) {
             return Blocking([&] { return self.Resync(step, source); });
           })
      .def("watch_for_cycles", &Self::WatchForCycles, without_gil)
      .def("begin_program", [](Self& self, Text thread,
                               bool repeats) { self.steps().BeginProgram(thread, repeats); })
      .def("fail_program",
           [](Self& self, int64_t calls, Text why) { self.steps().FailProgram(calls, why); })
      .def("abandon", [](Self& self, Text why) { self.steps().Abandon(why); })
      .def_prop_ro("calls_of_program", [](Self& self) { return self.steps().calls_of_program(); })
      .def("share",
           [](Self& self, const nb::bytes& data, Text source) {
             return ToList(
                 Blocking([&, bytes = ToString(data)] { return self.Share(bytes, source); }));
           })
      .def(
          "split",
          [](Self& self, std::optional<int64_t> color, int64_t key, Text name, Text source,
             const std::optional<std::string>& refusal) {
            return Blocking([&] {
              Self::Options options = self.options();
              options.name = name;
              return self.Split(color, key, std::move(options), source, ToRefusal(refusal));
            });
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
  // The reference is never dropped, since the last user of the census may not hold the GIL.
  module.def("set_census", [](nb::object census) {
    processes::SetCensus([census = census.release()] {
      std::vector<std::string> names;
      if (!nb::is_alive() || !Py_IsInitialized()) return names;
      const nb::gil_scoped_acquire gil;
      return nb::cast<std::vector<std::string>>(census());
    });
  });
  module.def("join_world", JoinWorld);
  module.def("unique_id", UniqueId, nb::arg("host").none(), nb::arg("reusable"));
  module.def("machine_key", MachineKey);
  module.def("mpi_allgather", MpiAllgather);
}

// Python carries a rank's facts as bytes.
void BindTransportChoice(nb::module_& module) {
  module.attr("CONTESTED_BYTES") = gpu::kContestedBytes;
  module.def("set_gpu_environment", [](std::string host_id, bool pooled, bool peer_access) {
    gpu::SetEnvironment({std::move(host_id), pooled, peer_access});
  });
  module.def("gpu_facts", [](uintptr_t address) {
    return ToBytes(wire::Encode(Blocking([&]() -> Result<gpu::Facts> {
      const auto* const memory = reinterpret_cast<const void*>(address);
      JAXCOLL_ASSIGN(cuda::Gpu* const gpu, cuda::Gpu::OfAddress(memory));
      return gpu::FactsOf(*gpu, memory);
    })));
  });
  module.def("visible_gpu_facts", [] {
    nb::list all;
    for (const gpu::Facts& facts : Blocking(gpu::VisibleFacts))
      all.append(ToBytes(wire::Encode(facts)));
    return all;
  });
  const auto decode = [](const std::vector<nb::bytes>& encoded) {
    std::vector<gpu::Facts> all;
    for (const nb::bytes& one : encoded)
      all.push_back(wire::Decode<gpu::Facts>(ToString(one)).value());
    return all;
  };
  module.def("direct_is_sure",
             [decode](const std::string& setting, int size, const std::vector<nb::bytes>& facts) {
               return gpu::Choose(setting, size, decode(facts)).kind == gpu::Choice::kDirect;
             });
  module.def("gpu_links", [decode](const std::vector<nb::bytes>& facts) {
    constexpr const char* kNames[] = {"same", "NVLink", "PCIe", "none", "hidden", "network"};
    const std::vector<gpu::Facts> all = decode(facts);
    std::vector<std::vector<std::string>> links;
    for (const gpu::Facts& from : all) {
      std::vector<std::string>& row = links.emplace_back();
      for (const gpu::Facts& to : all)
        row.push_back(kNames[static_cast<int>(LinkBetween(from, to))]);
    }
    return links;
  });
  module.def("gpu_host",
             [decode](const nb::bytes& facts) { return ToBytes(gpu::HostOf(decode({facts})[0])); });
  module.def("shares_buffers", [](int pattern, int size, const std::vector<int64_t>& piece_bytes) {
    Call call = {.pattern = static_cast<Pattern>(pattern), .size = size};
    for (const int64_t bytes : piece_bytes) call.leaves.push_back({.input_bytes = bytes});
    return gpu::SharesBuffers(call);
  });
  module.def("gpu_sharing",
             [decode](const std::vector<nb::bytes>& facts) { return gpu::Sharing(decode(facts)); });
}

// `join` returns a communicator's serial number, or an error as (code, message, ranks).
void SetMeshJoiner(nb::object join) {
  if (join.is_none()) return SetJoiner(nullptr);
  // The reference is never dropped, since the last user of the joiner may not hold the GIL.
  SetJoiner([join = join.release()](const JoinKey& key, int rank) -> Result<Communicator::Handle> {
    const nb::gil_scoped_acquire gil;
    const nb::object outcome = join(key.gpu, key.devices, rank);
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
  module.attr("FORMAT") = ffi::kFormat;
  module.def("targets", Targets);
  module.def("set_source", ffi::SetSource);
  module.def("source_of", ffi::SourceOf);
  module.def("history", HistoryEntries);
  module.def("crossed_bytes", [] { return crossed_bytes.load(); });
  module.def("take_failures", TakeFailures);
  module.def("note_postponed", Communicator::NotePostponed,
             nb::call_guard<nb::gil_scoped_release>());
  module.def("watch_exceptions", WatchExceptions);
  module.def("fail_at_exit", FailAtExit);
  module.def("set_mesh_timeout", SetMeshTimeout);
  module.def("set_log_pipe", SetLogPipe);
  module.def("set_library_paths", SetLibraryPaths);
  module.def("choose_mpi_library", mpi::ChooseLibrary);
  module.def("watch_interrupts", WatchInterrupts);
  module.def("set_mesh_joiner", SetMeshJoiner, nb::arg().none());
  module.def("abandon_runs", cpu::Program::AbandonRuns, nb::call_guard<nb::gil_scoped_release>());
  module.def("close_meshes", World::CloseAll, nb::call_guard<nb::gil_scoped_release>());
  module.def("describe_nccl", [] { return Blocking(nccl::Load); });
  module.def("nccl_table", [] { return reinterpret_cast<uintptr_t>(&nccl::api().GetVersion); });
  module.def("describe_nvrtc", [] { return Blocking(cuda::DescribeCompiler); });
  module.def("compile_kernels", [](const std::string& file, int architecture) {
    return ToBytes(*Blocking([&] { return cuda::Compile(file, architecture); }));
  });
  BindCommunicator(module);
  BindTransportChoice(module);
}

}  // namespace jaxcoll
