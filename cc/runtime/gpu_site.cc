#include "runtime/gpu_site.h"

#include "control/perform.h"
#include "core/text.h"

namespace jaxcoll {
namespace {

Result<int> ReadPosition(const Site& site, const GpuSite::Execution& execution) {
  JAXCOLL_ASSIGN(cuda::Gpu* const gpu, cuda::Gpu::OfStream(execution.stream));
  const cuda::ScopedContext scope(gpu->context());
  uint32_t position;
  JAXCOLL_TRY(cuda::CopyNow(&position, execution.position, sizeof(position), execution.stream));
  JAXCOLL_TRY(site.CheckPosition(position));
  return static_cast<int>(position);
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
  std::unique_lock lock(lock_);
  Device device = devices_[execution.ordinal];
  lock.unlock();

  MeshBoard board(site_, execution.run, device.position);
  if (!device.team || device.team->retired()) {
    const Result<GpuTeam*> team =
        GpuTeam::Join(board, execution.ordinal,
                      {site_.partition->group(device.position).name, transport_, execution.stream,
                       execution.position, site_.partition->positions()});
    if (!team.ok()) return board.Fail(team.status());
    device.team = *team;
    lock.lock();
    devices_[execution.ordinal] = device;
    lock.unlock();
  }

  if (device.team->Suspect(board.rank())) {
    const std::vector<Status> faults = GpuTeam::TakeFaults();
    for (size_t i = 1; i < faults.size(); ++i) NoteFailure(faults[i]);
    if (!faults.empty()) return board.Fail(faults[0]);
  }
  GpuTeam::Member& member = device.team->member(board.rank());
  if (direct::DirectTransport* direct = member.transport.direct())
    direct->SetTimeout(MeshTimeout());
  const Status status = body(board, *device.team);
  return status.ok() ? status : board.Fail(status);
}

Status GpuSite::Execute(const Execution& execution, Request& request) {
  return WithTeam(execution, [&](MeshBoard& board, GpuTeam& team) {
    request.rank = board.rank();
    request.stream = execution.stream;
    request.devices = site_.partition->positions();
    GpuTeam::Member& member = team.member(request.rank);
    std::lock_guard lock(member.mutex);
    const Outcome outcome = Perform(request, board, member.transport);
    if (outcome.usable || !board.met()) return outcome.status;
    // Fail first, so that the other ranks raise this cause and not the abort.
    const Status cause = board.Fail(outcome.status);
    team.Retire();
    return cause;
  });
}

Status GpuSite::Bind(const Execution& execution, uint32_t* binding) {
  return WithTeam(execution, [&](MeshBoard& board, GpuTeam& team) -> Status {
    direct::DirectTransport* const direct = team.member(board.rank()).transport.direct();
    if (!direct) {
      return Status(Code::kUsage,
                    "command_buffers needs the direct transport, which cannot serve these GPUs. "
                    "Turn it off; JAXCOLL_LOG=debug gives the reason.");
    }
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

void CollectGpuFaults() {
  for (const Status& fault : GpuTeam::TakeFaults()) NoteFailure(fault);
}

}  // namespace jaxcoll
