// What is fixed about a call site when its program is compiled. A Call is immutable once sealed,
// and then any thread may read it.
#pragma once

#include <array>
#include <climits>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "core/kinds.h"
#include "core/status.h"
#include "core/tokens.h"

namespace jaxcoll {

struct Leaf {
  int64_t input_bytes = 0;
  int64_t output_bytes = 0;

  // kDense. If not 0, the input is cut into one piece for each rank: it is a repeating series of
  // runs of this length, one for each rank in turn. If 0, every receiver gets the whole input.
  int64_t split_bytes = 0;
  // kDense. The same for how the output is put together from the sources' pieces.
  int64_t concat_bytes = 0;
  Element element = Element::kBytes;

  // kRows, kSlices and kTokens.
  int64_t row_bytes = 0;

  // Output that no piece covers gets this value, repeated to 16 bytes. A run to fill always
  // starts on an element boundary. With kSlices, only the rows past the sum of the rank's
  // receive counts get it.
  bool fills = true;
  std::array<std::byte, 16> fill = {};
};

// A tree that goes to one peer or comes from it: consecutive inputs, or consecutive outputs.
struct Message {
  int peer = 0;
  int first_leaf = 0;
  int leaves = 0;
  std::string description;  // "float32[2,3] tag=0". Both ends must give the same.
};

// How a call reads in errors and in the history.
struct Label {
  std::string description;  // "broadcast float32[2,3] root=0"
  std::string source;       // "train.py:88"

  std::string text() const { return description + " (" + source + ")"; }
};

// Where a call comes from, as hashes. 0 is none.
struct Origin {
  uint64_t line = 0;  // Only of a collective on a communicator.
  uint64_t name = 0;  // The user's, which stands for the line and the thread.

  // 0 if the rule on origins is not for this call.
  uint64_t digest() const { return line && name ? name : line; }
};

// What ranks compare before any data moves.
struct Header {
  uint64_t layout = 0;   // A hash of the name, and all that memory safety needs.
  uint64_t meaning = 0;  // A hash of the op, dtypes, shapes, tree and role; 0 with checks off.
  bool operator==(const Header&) const = default;
};

struct Call {
  Pattern pattern = Pattern::kDense;
  int size = 0;  // Of the group.
  // For kMessages, the leaves that are sent (no output) and then those received (no input).
  std::vector<Leaf> leaves;
  int max_sms = INT_MAX;  // For a kernel of ours. The ranks need not agree on it.

  // kDense.
  Route route = Route::kAll;
  int root = 0;
  std::vector<int> sources;  // kPairs: whom each rank receives from, or -1.
  Reduction reduction = Reduction::kNone;

  // kRows and kSlices.
  int64_t input_rows = 0;
  int64_t output_rows = 0;
  int64_t slices = 1;  // For each peer.
  std::array<bool, kIndexSlots> has_index = {};
  bool drops = false;  // Clamp bad counts, and raise nothing. Slices must not overlap then.
  // If not empty, a rank whose first send count is negative raises this on every rank, even with
  // `drops`. Its first send offset holds the value at fault.
  std::string alarm;
  std::string limit = "capacity";  // The user's name for `output_rows`.

  Tokens tokens = {};

  // kMessages.
  std::vector<Message> sends;
  std::vector<Message> recvs;

  std::shared_ptr<const Label> label;
  Origin origin;
  Header header;

  bool counted() const { return pattern == Pattern::kRows || pattern == Pattern::kSlices; }
  // Whether its counts can make it fail.
  bool may_raise() const { return (counted() && !drops) || !alarm.empty(); }
  bool checks() const { return header.meaning != 0; }

  // kDense.
  bool splits() const;
  bool Connects(int source, int destination) const;
  int64_t PieceBytes(const Leaf& leaf) const {
    return leaf.split_bytes ? leaf.input_bytes / size : leaf.input_bytes;
  }
  // Whether a piece is more than one run there.
  bool StridedInput(const Leaf& leaf) const {
    return leaf.split_bytes && leaf.split_bytes < PieceBytes(leaf);
  }
  bool StridedOutput(const Leaf& leaf) const {
    return leaf.concat_bytes && leaf.concat_bytes < PieceBytes(leaf);
  }

  // Checks that no plan for this call can leave its buffers, and sets `header.layout`.
  Status Seal();
};

}  // namespace jaxcoll
