#include "runtime/gpu_site.h"

#include "control/perform.h"
#include "core/text.h"
#include "runtime/gpu_pause.h"

namespace jaxcoll {
namespace {

// Where the host can see a timeout too, it raises in the run itself, and the GPU only afterwards.
constexpr double kHostGoesFirstSeconds = 0.5;

Result<int> ReadPosition(const Site& site, const GpuSite::Execution& execution) {
  JAXCOLL_ASSIGN(cuda::Gpu* const gpu, cuda::Gpu::OfStream(execution.stream));
  const cuda::ScopedContext scope(gpu->context());
  uint32_t position;
  JAXCOLL_TRY(cuda::CopyNow(&position, execution.position, sizeof(position), execution.stream));
  JAXCOLL_TRY(site.CheckPosition(position));
  return static_cast<int>(position);
}

// As Perform, for a call that needs no agreement.
Outcome RunAhead(const Request& request, MeshBoard& board, Transport& transport) {
  const Call& call = *request.call;
  const Plan plan = transport.PlansOnDevice(call) ? Plan() : PlanStatic(call, request.rank);
  const Status status = transport.Run(request, plan, board);
  if (request.rank == 0) {
    History& history = *board.group().history;
    history.End(history.Begin(call.label),
                status.ok() ? History::State::kDone : History::State::kFailed);
  }
  return {status, status.ok()};
}

}  // namespace

Result<int> GpuSite::Position(const Execution& execution) {
  std::unique_lock lock(lock_);
  if (const int known = devices_[execution.ordinal].position; known >= 0) return known;
  lock.unlock();
  const Result<int> position = ReadPosition(site_, execution);
  if (!position.ok()) return FailRun(execution.run, position.status(), /*strands_others=*/true);
  lock.lock();
  return devices_[execution.ordinal].position = *position;
}

template <typename Body>
Status GpuSite::WithTeam(const Execution& execution, Body body) {
  JAXCOLL_TRY(Position(execution).status());
  PauseToFree(site_, execution.run);
  std::unique_lock lock(lock_);
  Device device = devices_[execution.ordinal];
  lock.unlock();

  MeshBoard board(site_, execution.run, device.position);
  if (!device.team || device.team->retired()) {
    const Result<GpuTeam*> team = GpuTeam::Join(board, execution.ordinal,
                                                {board.group().name, transport_, execution.stream,
                                                 execution.position, site_.partition->positions()});
    if (!team.ok()) return board.Fail(team.status());
    device.team = *team;
    device.run_length = std::make_shared<int64_t>();
    device.age = std::make_shared<Age>();
    lock.lock();
    devices_[execution.ordinal] = device;
    lock.unlock();
  }

  if (device.team->Suspect(board.rank())) {
    Status first;
    GpuTeam::TakeFaults([&](const Status& fault) {
      if (!first.ok()) return NoteFailure(fault);
      first = board.Fail(fault);
    });
    JAXCOLL_TRY(first);
  }
  GpuTeam::Member& member = device.team->member(board.rank());
  if (direct::DirectTransport* direct = member.transport.direct())
    direct->SetTimeout(MeshTimeout() + kHostGoesFirstSeconds);
  const Status status = body(board, device);
  return status.ok() ? status : board.Fail(status);
}

Status GpuSite::Execute(const Execution& execution, Request& request) {
  return WithTeam(execution, [&](MeshBoard& board, const Device& device) {
    const Call& call = site_.call;
    GpuTeam& team = *device.team;
    request.rank = board.rank();
    request.devices = site_.partition->positions();
    GpuTeam::Member& member = team.member(request.rank);
    std::lock_guard lock(member.mutex);
    const bool is_direct = member.transport.direct();
    if (call.pattern == Pattern::kTokens && !is_direct) {
      return Status(Code::kUsage, Cat("'", call.label->description,
                                      "' was compiled for the direct transport, which cannot serve "
                                      "these GPUs. Set JAXCOLL_TRANSPORT=nccl."));
    }
    member.latest_run.store(execution.run, std::memory_order_relaxed);
    board.OnAbandon([&team, &board](const Status& failure) {
      team.Retire(board.Fail(team.Explain(failure, board.rank())));
    });
    const bool begins = member.run != execution.run;
    request.settling = device.age->Settling(execution.run);
    request.covered = uniform_ && !is_direct && !begins && member.run_length.Continues();
    // Before looking whether the team is retired: Retire makes these steps in the other order.
    if (request.covered) member.covering_run = execution.run;
    const bool agreed = uniform_ && !request.settling && !begins;
    const bool runs_ahead =
        agreed && (is_direct || request.covered) &&
        (!call.counted() || (call.drops && member.transport.PlansOnDevice(call)));
    request.launches_first = agreed && is_direct && direct::DirectTransport::JudgesCounts(call);
    // A meeting would take a rank that is several calls behind for one that has made them.
    if (!runs_ahead && !begins && member.ran_ahead) team.AwaitLaggards(request.rank);
    if (team.retired()) return team.end();
    board.CompareCalls(member.calls);
    Outcome outcome = runs_ahead ? RunAhead(request, board, member.transport)
                                 : Perform(request, board, member.transport);
    if (outcome.status.ok()) {
      // Only now, so that all ranks keep the same records.
      if (begins) member.run_length.Begin(device.run_length);
      member.run = execution.run;
      device.age->Count(execution.run);
      member.ran_ahead = runs_ahead;
      member.Count(call.label);
      if (!is_direct && !request.covered) member.covering_run = GpuTeam::kNoRun;
      return outcome.status;
    }
    if (board.out_of_step()) {
      outcome = {Status(Code::kAborted,
                        Cat("an earlier program failed on some of the GPUs of ", board.group().name,
                            ", and left calls that only the others made. They have been aborted: "
                            "run this program again.")),
                 /*usable=*/false};
    }
    // Only a verdict on the counts shows that every rank has launched.
    const Code code = outcome.status.code();
    if (request.launches_first && code != Code::kUsage && code != Code::kCapacity) {
      outcome.usable = false;
    }
    const bool queued = board.met() || runs_ahead || request.launches_first;
    if (outcome.usable || !queued) return outcome.status;
    // Fail first, so that the other ranks raise this cause and not the abort.
    const Status cause = board.Fail(outcome.status);
    team.Retire(cause);
    return cause;
  });
}

Status GpuSite::Bind(const Execution& execution, uint32_t* binding) {
  return WithTeam(execution, [&](MeshBoard& board, const Device& device) -> Status {
    GpuTeam& team = *device.team;
    GpuTeam::Member& member = team.member(board.rank());
    direct::DirectTransport* const direct = member.transport.direct();
    if (!direct) {
      return Status(Code::kUsage,
                    "command_buffers needs the direct transport, which cannot serve these GPUs. "
                    "Turn it off; JAXCOLL_LOG=debug gives the reason.");
    }
    // XLA makes a program's graphs and streams before its first call. That can wait for running
    // kernels, so no rank may launch one that waits for a rank that is still at it.
    std::unique_lock lock(member.mutex);
    const bool begins = device.age->Count(execution.run);
    lock.unlock();
    if (uniform_ && begins) JAXCOLL_TRY(board.Share({}).status());
    if (board.rank() == 0) team.trail().Follow(direct->signals(), *board.group().history);
    return direct->WriteCapturedBinding(binding, execution.stream);
  });
}

Status CapturedSite::Launch(Request& request, const uint32_t* binding) const {
  if (site_.call.size > direct::kMaxRanks) {
    return Status(Code::kUsage, Cat("a captured call has at most ", direct::kMaxRanks, " ranks."));
  }
  JAXCOLL_ASSIGN(cuda::Gpu* const gpu, cuda::Gpu::OfStream(request.stream));
  const cuda::ScopedContext scope(gpu->context());
  // The first launch loads the kernels, which CUDA refuses during a strict capture.
  constexpr int kRelaxed = 2;
  int mode = kRelaxed;
  JAXCOLL_CUDA(ThreadExchangeStreamCaptureMode, &mode);
  const Result<direct::Launcher*> launcher = direct::Launcher::Of(*gpu);
  JAXCOLL_CUDA(ThreadExchangeStreamCaptureMode, &mode);
  JAXCOLL_TRY(launcher.status());
  request.devices = site_.partition->positions();
  return (*launcher)->Launch(request, {.binding_index = binding, .tag = tag_.value()});
}

}  // namespace jaxcoll
