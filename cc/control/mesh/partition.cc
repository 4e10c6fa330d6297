#include "control/mesh/partition.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "core/immortal.h"
#include "core/text.h"

namespace jaxcoll {
namespace {

struct Partitions : std::map<std::tuple<std::string, int, std::vector<int64_t>>, Partition> {};

}  // namespace

Result<const Partition*> Partition::Intern(const std::string& name, int group_size,
                                           std::span<const int64_t> members) {
  std::tuple key(name, group_size, std::vector(members.begin(), members.end()));
  const Locked<Partitions> known;
  if (const auto found = known->find(key); found != known->end()) {
    return &found->second;
  }

  const int count = std::ssize(members);
  Partition partition;
  partition.members_.assign(members.begin(), members.end());
  partition.places_.resize(count);
  partition.groups_.resize(count / group_size);
  bool valid = count > 0 && count % group_size == 0;
  for (int i = 0; valid && i < count; ++i) {
    valid = members[i] >= 0 && members[i] < count && partition.places_[members[i]].group < 0;
    if (!valid) break;
    partition.places_[members[i]] = {i / group_size, i % group_size};
    partition.groups_[i / group_size].positions.push_back(members[i]);
  }
  if (!valid) {
    return Status(Code::kUsage, Cat("the members of ", name, " do not form groups of ", group_size,
                                    ". Make the custom call with one of jaxcoll's functions."));
  }
  for (Group& group : partition.groups_) {
    group.name = name;
    if (count > group_size) group.name += Cat(" (mesh positions ", Ranges(group.positions, 8), ")");
    group.history = History::Create(group.name);
  }
  return &known->emplace(std::move(key), std::move(partition)).first->second;
}

const std::string* Partition::NameOfWhole() const {
  return groups_.size() == 1 && std::ranges::is_sorted(members_) ? &groups_[0].name : nullptr;
}

}  // namespace jaxcoll
