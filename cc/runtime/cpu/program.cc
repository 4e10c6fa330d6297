#include "runtime/cpu/program.h"

#include <algorithm>

#include "control/mesh/meetings.h"
#include "core/immortal.h"
#include "runtime/cpu/device.h"

namespace jaxcoll::cpu {
namespace {

struct Programs : std::map<int64_t, std::weak_ptr<Program>> {};  // By module.

}  // namespace

std::shared_ptr<Program> Program::Of(int64_t module, int64_t fingerprint, World::Mesh mesh) {
  const Locked<Programs> programs;
  if (std::shared_ptr<Program> known = (*programs)[module].lock()) return known;
  std::erase_if(*programs, [](const auto& entry) { return entry.second.expired(); });
  const auto made = std::make_shared<Program>(fingerprint, std::move(mesh));
  (*programs)[module] = made;
  return made;
}

// A device runs one program at a time, so a run that has not ended is its program's latest.
void Program::AbandonRuns(int64_t fingerprint, const std::string& why) {
  const Programs all = *Locked<Programs>();
  const Status cause(Code::kAborted, why);
  for (const auto& [module, known] : all) {
    const std::shared_ptr<Program> program = known.lock();
    if (!program || program->fingerprint_ != fingerprint) continue;
    std::unique_lock own(program->mutex_);
    const std::optional<int64_t> run = program->latest_run_;
    const auto devices = program->devices_;
    own.unlock();
    if (!run) continue;
    AbandonRun(*run, cause);  // First, or a device would take it for a failure of its own.
    for (const auto& [position, device] : devices) device->Abandon(*run, cause);
  }
}

void Program::AddGroup(GroupKey key) {
  std::lock_guard lock(mutex_);
  groups_.insert(std::move(key));
}

std::vector<GroupKey> Program::Groups() const {
  std::unique_lock lock(mutex_);
  std::vector<GroupKey> keys(groups_.begin(), groups_.end());
  lock.unlock();
  const auto contents = [](const GroupKey& key) {
    return std::tie(key.partition->group(0).name, key.partition->members(), key.transport);
  };
  std::ranges::sort(keys, {}, contents);
  return keys;
}

void Program::NoteRun(int64_t run) {
  std::lock_guard lock(mutex_);
  latest_run_ = run;
}

Result<Device*> Program::DeviceAt(int position) {
  std::lock_guard lock(mutex_);
  if (const auto known = devices_.find(position); known != devices_.end()) return known->second;
  JAXCOLL_ASSIGN(World* const world, World::Find(mesh_, /*run=*/0, /*ordinal=*/0, position));
  return devices_[position] = &Device::Of(*world, position);
}

}  // namespace jaxcoll::cpu
