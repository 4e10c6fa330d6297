// The memory and the arguments of the direct kernels. The host and the kernels compile this file.
#pragma once

#include "cuda/arguments.h"

namespace jaxcoll::direct {

using cuda::Bytes;
using Epoch = unsigned;

constexpr int kMaxRanks = cuda::kWarp;  // A lane stands for a peer.
constexpr int kThreads = 512;           // More would leave each too few registers.
constexpr int kWarps = kThreads / cuda::kWarp;
// Launches carry their leaves as arguments, and small arguments launch faster.
constexpr int kFewLeaves = 4;
constexpr int kManyLeaves = 128;
// What a warp reduces in one step. It is less than a tile, since it is read from every rank.
constexpr Bytes kReduceBytes = 2 * cuda::kWarp * 16;

// Each half carries the epoch of the call that wrote it. Eight bytes always arrive whole, so a word
// publishes itself, and its writer needs no fence.
struct alignas(16) Word {
  unsigned low, low_epoch, high, high_epoch;
};

// What one rank writes into a peer's mailbox.
struct alignas(128) Letter {
  Word ready;  // The call's tag. Says that the writer's buffers may be used.
  Word done;  // Whether it failed. Says that it has finished with the reader's buffers and letters.
  struct {
    Word input, output;
  } leaves[kManyLeaves];
  Word offers[kMaxRanks];        // By destination.
  Word recv_offsets[kMaxRanks];  // By source.
};

// In each rank's device memory. It starts as zeros.
struct Mailbox {
  Letter letters[kMaxRanks];  // By writer.
  unsigned dead;              // Set by any rank that gives up. It is never cleared.
  // Only the owner's kernels use the rest.
  alignas(128) Epoch epoch;  // Calls so far. It lives here so that a replayed graph advances it.
  unsigned blocks;           // Of the running kernel: 1 for each that ended, kFailedBlock if badly.
  unsigned long long holder;  // The tag of the captured call that is using the mailbox, or 0.
};

constexpr unsigned kFailedBlock = 1 << 16;

enum class Fault : int { kNone, kMismatch, kTimeout, kAlarm };

constexpr Epoch kTrailLength = 256;

// In pinned host memory, one for a group.
struct Signals {
  int abort;  // Set by the host, or by a kernel that gives up. Ends every wait.
  unsigned long long timeout_ns;
  struct Report {
    Fault fault;                         // Publishes the rest. It is never cleared.
    int waiting;                         // Whether a kernel has been waiting for a while.
    unsigned absent;                     // A bit for each rank.
    unsigned long long tags[kMaxRanks];  // For an alarm: its number, then the value at fault.
  } reports[kMaxRanks];                  // By rank.
  Word trail[kTrailLength];  // By epoch: twice a captured call's tag, plus 1 if it failed.
};

// All that a kernel needs to know of its group.
struct Binding {
  int rank;
  int size;
  Signals* signals;
  Mailbox* mailboxes[kMaxRanks];
};

constexpr unsigned kMaxBindings = 4096;

struct LeafArguments {
  const char* input;
  char* output;
  Bytes unit_bytes;  // Of a piece, or of a row.
  Bytes output_bytes;
  union {
    struct {
      Bytes split_bytes, concat_bytes;
    } runs;                // kDense.
    cuda::FillValue fill;  // kRows.
  };
  // The warps that work on this leaf, so that many small leaves move side by side.
  unsigned short first_warp, warps;
  unsigned char element;
  bool fills;
};

struct CallArguments {
  // Into the GPU's table of bindings. A captured call finds it on the device, and others here.
  const unsigned* binding_index;
  unsigned binding;
  int size;
  // Names the site of a captured call, whose ranks the host has not compared. Else 0.
  unsigned long long tag;

  Pattern pattern;
  Route route;
  Reduction reduction;
  int root;
  int leaves;
  signed char sources[kMaxRanks];

  unsigned alarm;       // Its number, or 0.
  bool all_or_nothing;  // kRows: if any rank's rows do not fit, none move.
  Rows input_rows, output_rows, slices;
  IndexArray indices[kIndexSlots];
  unsigned* tallies[kIndexSlots];
};

template <int kLeaves>
struct Arguments {
  CallArguments call;
  LeafArguments leaves[kLeaves];
};

struct TokenArguments : Arguments<1> {
  TokenOperands operands;
  TokenStep step;
  int count, choices, capacity;
};

}  // namespace jaxcoll::direct
