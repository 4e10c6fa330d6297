// How the ranks of a mesh group in several processes choose their next calls. XLA:CPU reaches
// independent calls in any order, so each rank posts all that it is waiting at, and they make
// those that everyone has. Pure functions, for any thread.
#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "control/board.h"

namespace jaxcoll::span {

// One execution of a site, named so that all processes name it alike.
struct Item {
  int64_t site;
  // The program's runs since the group last made this call, or kFirst. XLA's run ids count a
  // program's runs in every process, but need not start at the same value.
  int64_t runs;

  static constexpr int64_t kFirst = -1;

  bool SameAs(const Item& other) const {
    return site == other.site && (runs == other.runs || runs == kFirst || other.runs == kFirst);
  }
};

struct Agenda {
  std::vector<Item> waiting;  // Oldest first.
  // Calls that this rank will never make, because their run has failed with `cause`.
  std::vector<Item> cancelled;
  Status cause;
  bool blocks = false;                 // It can reach no other call while it waits.
  bool overdue = false;                // It has waited for the timeout.
  std::shared_ptr<const Label> label;  // Of the oldest call.

  Proposal Encode() const;
};

// What one rank does after a round. Both lists index its `waiting`.
struct Decision {
  std::vector<size_t> make;  // In the order that all ranks use.
  std::vector<std::pair<size_t, Status>> fail;
};

Decision Decide(std::span<const Proposal> round, int rank, const std::string& group);

}  // namespace jaxcoll::span
