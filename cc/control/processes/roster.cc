#include "control/processes/roster.h"

#include <map>

namespace jaxcoll::processes {
namespace {

constexpr int kChildren = 4;

}  // namespace

Roster::Roster(int rank, std::vector<Contact> contacts)
    : rank_(rank), contacts_(std::move(contacts)) {
  std::map<uint64_t, int> indices;
  for (int other = 0; other < size(); ++other) {
    const auto [entry, added] = indices.try_emplace(contacts_[other].machine, hosts_.size());
    if (added) hosts_.emplace_back();
    host_index_.push_back(entry->second);
    places_.push_back(std::ssize(hosts_[entry->second]));
    hosts_[entry->second].push_back(other);
  }
  if (!leads()) return;
  const int host = host_index_[rank];
  if (host > 0) parent_ = hosts_[(host - 1) / kChildren][0];
  for (int i = 1; i <= kChildren && host * kChildren + i < std::ssize(hosts_); ++i) {
    children_.push_back(hosts_[host * kChildren + i][0]);
  }
}

std::vector<int> Roster::Neighbours() const {
  if (!leads()) return {locals()[0]};
  std::vector<int> neighbours(locals().begin() + 1, locals().end());
  neighbours.insert(neighbours.end(), children_.begin(), children_.end());
  if (parent_) neighbours.push_back(*parent_);
  return neighbours;
}

}  // namespace jaxcoll::processes
