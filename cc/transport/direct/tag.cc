#include "transport/direct/tag.h"

#include <deque>
#include <map>
#include <mutex>

#include "core/immortal.h"

namespace jaxcoll::direct {
namespace {

constexpr size_t kDestroyedTags = 1024;

struct Tags {
  std::mutex mutex;
  uint64_t last = 0;
  std::map<uint64_t, std::shared_ptr<const Label>> labels;
  std::deque<uint64_t> destroyed;
  std::shared_ptr<const Label> gone =
      std::make_shared<const Label>(Label{"a captured call", "a program that is gone"});
};

}  // namespace

Tag::Tag(std::shared_ptr<const Label> label) {
  Tags& tags = Immortal<Tags>();
  std::lock_guard lock(tags.mutex);
  value_ = ++tags.last;
  tags.labels[value_] = std::move(label);
}

Tag::~Tag() {
  Tags& tags = Immortal<Tags>();
  std::lock_guard lock(tags.mutex);
  tags.destroyed.push_back(value_);
  if (tags.destroyed.size() <= kDestroyedTags) return;
  tags.labels.erase(tags.destroyed.front());
  tags.destroyed.pop_front();
}

std::shared_ptr<const Label> Tag::LabelOf(uint64_t value) {
  Tags& tags = Immortal<Tags>();
  std::lock_guard lock(tags.mutex);
  const auto found = tags.labels.find(value);
  return found == tags.labels.end() ? tags.gone : found->second;
}

}  // namespace jaxcoll::direct
