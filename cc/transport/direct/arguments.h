// The memory and the arguments of the direct kernels. The host and the kernels compile this file.
#pragma once

#include "core/count_table.h"
#include "core/tokens.h"
#include "cuda/arguments.h"

namespace jaxcoll::direct {

using cuda::Bytes;
using Bits = unsigned long long;

constexpr int kMaxRanks = CountTable::kRanks;  // A lane stands for a peer.
constexpr int kThreads = 512;                  // More would leave each too few registers.
constexpr int kWarps = kThreads / cuda::kWarp;
// Launches carry their leaves as arguments, and small arguments launch faster.
constexpr int kFewLeaves = 4;
constexpr int kManyLeaves = 128;
// Leaves times ranks in one launch: a block keeps the addresses of that many in shared memory.
constexpr int kMaxBuffers = 1024;
constexpr int kMaxCountedBuffers = 448;
// What a warp reduces in one step. It is less than a tile, since it is read from every rank.
constexpr Bytes kReduceBytes = 2 * cuda::kWarp * 16;

// Numbers a group's calls, in 31 bits. The top bit is set, so that zeros belong to no call.
using Epoch = unsigned;
constexpr Epoch kEpochBit = 0x80000000;
// Words that are older than this are cleared this often, before their epoch can come round again.
constexpr Epoch kScrubPeriod = 1 << 29;
// Just before the wrap, so that each group's self-test crosses it.
constexpr Epoch kFirstEpoch = ~0u - 1;

// How many calls `later` is after `earlier`.
constexpr int Lead(Epoch later, Epoch earlier) {
  return static_cast<int>((later - earlier) * 2) / 2;
}

// Eight bytes of data. Each half holds four, below the epoch of the call that wrote it. PTX moves a
// half as a whole, so a word publishes itself and needs no fence.
struct alignas(16) Word {
  Bits low, high;
};

// The most that a rank sends one way, to all ranks together. Such data crosses the link once but at
// twice its size. Above this, that takes longer than two more trips would.
constexpr Bytes kOneWayBytes = 1 << 20;
// A warp moves it in chunks. Each leaf begins a new one.
constexpr int kChunkWords = cuda::kWarp * cuda::kLoadsInFlight;
constexpr int kOneWayChunks = kOneWayBytes / 8 / kChunkWords;

// A header holds a call's tag above these flags.
constexpr int kFlagBits = 8;
constexpr int kLineBits = 16;                      // A tag's lowest. Ranks do not compare them.
constexpr unsigned kAlarmFlag = 1 << kIndexSlots;  // Those below say which index arrays it has.

// What one rank writes into a peer's mailbox. A rank can be one call ahead of a peer, but not two,
// so what a one-way call uses is there twice: by the parity of the epoch.
struct alignas(128) Letter {
  struct Opening {
    Word header;
    Word rows;     // Those of its input, and above them those of its output.
    Word culprit;  // With kAlarmFlag.
    Word counts[kIndexSlots][kMaxRanks];
  } openings[2];
  Word done;  // Whether it failed. Says that it has finished with the reader's buffers and letters.
  Word buffers[kManyLeaves][2];  // The addresses of a leaf's input and output.
};

// The leaves that go from one rank to another in one launch.
constexpr int kPairLeaves = 16;

// The same for messages, whose epochs count the launches of one pair.
struct alignas(128) MessageLetter {
  Word ready, done;
  Word inputs[kPairLeaves];
};

// Addresses of another process, which this one finds `shift` bytes further on.
struct Window {
  Bits begin, bytes, shift;
};
constexpr int kMaxWindows = 1024;

constexpr Epoch kCallLogLength = 256;

enum class Fault : int {
  kNone,
  kCut,       // The host aborted, or a peer gave up.
  kMismatch,  // The ranks' tags differ.
  kOverlap,   // Two calls ran at once.
  kUnmapped,  // A peer named memory that this process has not mapped.
};

// In pinned host memory, one for each rank. Marks are numbered points in the rank's stream.
struct Signals {
  // The host writes these two. Work before the mark `vouched` is sure to end, and ignores aborts.
  int abort;
  Bits vouched;

  alignas(64) Bits reached;  // The last mark. Publishes all that the kernels before it wrote here.
  Fault fault;               // Publishes `tags`. It is never cleared.
  Bits waiting;              // Names a wait that has lasted, or is 0. Publishes the next three.
  Bits tag;
  unsigned absent;       // A bit for each rank.
  Bits tags[kMaxRanks];  // Of the call that each rank is in, or was in last.

  // The first call that refused its counts, since the host cleared `tag`.
  struct Refusal {
    Bits tag;
    long long entry;
    unsigned alarms;  // A bit for each rank.
    Rows culprits[kMaxRanks];
    CountTable counts;
  } refusal;

  // Copies of the mailbox's.
  Word call_log[kCallLogLength];
  Bits crossed_bytes;
};

// What one launch adds to `started` and to `finished`, shared out among its blocks.
constexpr Bits kLaunchWeight = 256;

// In each rank's device memory. It starts as zeros, but for `own`.
struct Mailbox {
  struct alignas(128) Own {
    // These hold the epoch. It lives here so that a replayed graph advances it.
    Bits started, finished;
    unsigned message_blocks;  // Of the running message kernel, those that have ended.
    int rank;
    bool shows_call_log;
    Signals* signals;
    Mailbox* peers[kMaxRanks];
    unsigned prepared_blocks;  // Of the running kernel, those that have narrowed their tokens.
    Bits crossed_bytes;        // That kTokens calls have read from peers, or written to them.
    Bits host_turn;            // About the millisecond in which a waiting warp last read `signals`.
  } own;
  Word call_log[kCallLogLength];  // By epoch: twice the tag, plus 1 if it failed; 0 if the host
                                  // logs it.
  Window windows[kMaxRanks][kMaxWindows];  // By peer. One of no bytes ends the list.

  // Peers write these. A small call touches only the mailbox's first page.
  alignas(128) unsigned dead;  // Set by any rank that gives up. It is never cleared.
  MessageLetter messages[kMaxRanks];
  struct Words {
    Letter letters[kMaxRanks];                    // By writer.
    Word one_way[kOneWayChunks][2][kChunkWords];  // By chunk and writer, then by parity.
  } words;

  alignas(256) char test_bytes[2 * kOneWayBytes + 32];
};

// A mailbox is aligned to this many bits, so that the rest of its address fits an operand.
constexpr int kHandleShift = 21;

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
  unsigned short first_chunk, end_chunk;  // Of a one-way call.
  // The warps that work on this leaf, so that many small leaves move side by side.
  unsigned short first_warp, warps;
  unsigned char element;
  bool fills;
  bool reads_input, writes_output;  // Whether peers do.
};

struct CallArguments {
  // A captured call is recorded before its group exists, so it finds its mailbox on the device.
  const unsigned* handle;
  Mailbox* mailbox;
  int size;
  unsigned reciprocal;  // 2^16 / size + 1, which divides the numbers of one-way steps exactly.
  Bits tag;             // Names the site.
  long long entry;      // Its number in the host's log, or 0.
  Bits header;          // It holds the tag if all ranks must have the same.
  bool is_logged;
  bool one_way;

  Pattern pattern;
  Route route;
  Reduction reduction;
  int root;
  int leaves;
  signed char sources[kMaxRanks];

  bool has_alarm;
  bool raises;           // kRows: if any rank's rows do not fit, none move.
  bool compares_counts;  // Whether they must also be as expected.
  Rows input_rows, output_rows, slices;
  IndexArray indices[kIndexSlots];
  unsigned* tallies[kIndexSlots];
};

template <int kLeaves>
struct Arguments {
  CallArguments call;
  LeafArguments leaves[kLeaves];
};

constexpr int kTokenLeaves = kMaxTokenLeaves + 2;

struct TokenArguments : Arguments<kTokenLeaves> {
  TokenOperands operands;
  Tokens tokens;

  constexpr int places_leaf() const { return call.leaves - 2; }
  constexpr int weights_leaf() const { return call.leaves - 1; }
};

struct MessageArguments {
  Mailbox* mailbox;
  Bits tag;
  Epoch epochs[kMaxRanks];  // 0 for a rank that takes no part.
  int count;
};

struct Parcel {
  char* buffer;
  Bits bytes : 48;
  Bits peer : 8;
  Bits slot : 7;  // Among the pair's leaves.
  Bits arrives : 1;
};

constexpr int kFewParcels = 8;
constexpr int kManyParcels = 2 * kMaxRanks * kPairLeaves;

template <int kParcels>
struct Messages {
  MessageArguments call;
  Parcel parcels[kParcels];
};

struct MarkArguments {
  Mailbox* mailbox;
  Bits mark;
};

}  // namespace jaxcoll::direct
