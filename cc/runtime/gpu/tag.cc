#include "runtime/gpu/tag.h"

#include <atomic>
#include <deque>
#include <map>

#include "control/processes/secret.h"
#include "core/immortal.h"
#include "transport/direct/arguments.h"

namespace jaxcoll::gpu {

struct Tag::Slot {
  std::atomic<const Call*> owner = nullptr;  // Publishes only its own value.
  std::shared_ptr<const Call> call;          // Needs the lock of all tags.
};

namespace {

// A kernel may name a site whose program has just been unloaded.
constexpr size_t kKeptTags = 1024;

struct Tags {
  std::map<uint64_t, std::weak_ptr<Tag::Slot>> slots;
  std::deque<std::shared_ptr<Tag::Slot>> newest;
  size_t made = 0;
};

}  // namespace

Tag::Tag(std::string_view name, std::string_view line)
    : value_((processes::Fingerprint(name) >> direct::kFlagBits ^
              processes::Fingerprint(line) % (1 << direct::kLineBits)) |
             1) {
  const Locked<Tags> tags;
  if (++tags->made % kKeptTags == 0) {
    std::erase_if(tags->slots, [](const auto& entry) { return entry.second.expired(); });
  }
  slot_ = tags->slots[value_].lock();
  if (!slot_) tags->slots[value_] = slot_ = std::make_shared<Slot>();
  if (tags->newest.size() == kKeptTags) tags->newest.pop_front();
  tags->newest.push_back(slot_);
}

void Tag::Claim(const std::shared_ptr<const Call>& call) const {
  if (slot_->owner == call.get()) return;
  const Locked<Tags> tags;
  slot_->call = call;
  slot_->owner = call.get();
}

std::shared_ptr<const Call> Tag::CallOf(uint64_t value) {
  const Locked<Tags> tags;
  const auto entry = tags->slots.find(value);
  const std::shared_ptr<Slot> slot = entry == tags->slots.end() ? nullptr : entry->second.lock();
  return slot ? slot->call : nullptr;
}

}  // namespace jaxcoll::gpu
