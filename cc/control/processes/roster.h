// Who is where, as one rank sees it. Immutable, so any thread may read it.
//
// The lowest rank of a host is its leader. The leaders form a tree, with rank 0 at its root.
#pragma once

#include <optional>
#include <vector>

#include "control/processes/frames.h"

namespace jaxcoll::processes {

class Roster {
 public:
  Roster(int rank, std::vector<Contact> contacts);

  int rank() const { return rank_; }
  int size() const { return std::ssize(contacts_); }
  const Contact& contact(int rank) const { return contacts_[rank]; }

  // The ranks of each host, ascending.
  const std::vector<std::vector<int>>& hosts() const { return hosts_; }
  const std::vector<int>& host_of(int rank) const { return hosts_[host_index_[rank]]; }
  const std::vector<int>& locals() const { return host_of(rank_); }
  bool is_local(int rank) const { return host_index_[rank] == host_index_[rank_]; }
  // Its position among the ranks of its host.
  int place(int rank) const { return places_[rank]; }
  bool leads() const { return place(rank_) == 0; }

  // In the tree. A rank that does not lead has neither.
  std::optional<int> parent() const { return parent_; }
  const std::vector<int>& children() const { return children_; }

  // The ranks that it always has links to: those of the tree, and a leader's own host.
  std::vector<int> Neighbours() const;

 private:
  int rank_;
  std::vector<Contact> contacts_;
  std::vector<std::vector<int>> hosts_;
  std::vector<int> host_index_;
  std::vector<int> places_;
  std::optional<int> parent_;
  std::vector<int> children_;
};

}  // namespace jaxcoll::processes
