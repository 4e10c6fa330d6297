#include "cuda/local.h"

#include <algorithm>
#include <atomic>
#include <bit>
#include <chrono>
#include <cstring>
#include <thread>

#include "core/spin.h"

namespace jaxcoll::cuda {
namespace {

constexpr char kFile[] = "cuda/local.cu";

// Shifts as many moves as fit into `arguments`, and returns their tiles.
int64_t TakeMoves(std::span<const Move>& moves, MoveArguments& arguments) {
  int64_t tiles = 0;
  for (; !moves.empty() && arguments.count < kWarp; moves = moves.subspan(1)) {
    arguments.moves[arguments.count++] = moves[0];
    tiles += Tiles(moves[0].bytes);
  }
  return tiles;
}

}  // namespace

Strided Locate(const std::byte* buffer, const Region& region) {
  char* const base = const_cast<char*>(reinterpret_cast<const char*>(buffer)) + region.offset;
  return region.contiguous() ? Strided{base} : Strided{base, region.run_bytes, region.stride_bytes};
}

Move CopyOf(Strided from, Strided to, int64_t bytes) { return {from, to, bytes}; }

Move FillOf(std::byte* destination, int64_t bytes, FillValue fill) {
  return {{}, Locate(destination, {}), bytes, fill};
}

FillValue FillValueOf(const Leaf& leaf) { return std::bit_cast<FillValue>(leaf.fill); }

Result<std::unique_ptr<Local>> Local::Create(Gpu& gpu, int group_size) {
  auto local = std::make_unique<Local>(Local(gpu));
  JAXCOLL_ASSIGN(local->move_kernel_, gpu.Kernel(kFile, "jaxcoll_move"));
  JAXCOLL_ASSIGN(local->read_kernel_, gpu.Kernel(kFile, "jaxcoll_read_counts"));
  const size_t bytes = sizeof(Readback) + kIndexSlots * sizeof(uint32_t) * group_size;
  JAXCOLL_ASSIGN(local->pinned_, AllocatePinned(gpu.context(), bytes));
  JAXCOLL_ASSIGN(local->event_, CreateEvent(gpu.context()));
  return local;
}

Status Local::Enter(Stream stream) {
  const Stream previous = std::exchange(last_stream_, stream);
  if (!previous || previous == stream) return {};
  JAXCOLL_CUDA(EventRecord, event_.get(), previous);
  JAXCOLL_CUDA(StreamWaitEvent, stream, event_.get(), 0);
  return {};
}

// Watching memory is faster than asking the driver, whose lock the other ranks need to launch.
Status Local::AwaitTicket(Stream stream) const {
  using namespace std::chrono_literals;
  const auto arrived = [this] {
    return std::atomic_ref(readback().ticket).load(std::memory_order_acquire) == ticket_;
  };
  const auto start = std::chrono::steady_clock::now();
  SpinUntil([&] { return arrived() || std::chrono::steady_clock::now() - start > 5ms; });
  while (!arrived()) {
    if (const int state = driver().StreamQuery(stream); state != kNotReady) {
      return Check(state, "StreamQuery");
    }
    std::this_thread::sleep_for(20us);
  }
  return {};
}

Result<std::vector<int64_t>> Local::ReadCounts(const Request& request) {
  const ScopedContext scope(gpu_.context());
  JAXCOLL_TRY(Enter(request.stream));
  const Call& call = *request.call;
  const int64_t length = call.size * call.slices;
  std::vector<Rows> values(kIndexSlots * length);
  ReadArguments arguments = {.readback = &readback()};
  std::array<IndexArray, kIndexSlots> on_host;
  for (int slot = 0; slot < kIndexSlots; ++slot) {
    arguments.indices[slot] = request.indices[slot];
    on_host[slot] = {values.data() + slot * length, IndexType::kS64};
  }
  for (; arguments.first < length; arguments.first += Readback::kLength) {
    arguments.count = std::min<int64_t>(length - arguments.first, Readback::kLength);
    arguments.ticket = ++ticket_;
    JAXCOLL_TRY(Launch(read_kernel_, 1, 4 * kWarp, request.stream, arguments));
    JAXCOLL_TRY(AwaitTicket(request.stream));
    for (int slot = 0; slot < kIndexSlots; ++slot) {
      std::copy_n(readback().values[slot], arguments.count,
                  &values[slot * length + arguments.first]);
    }
  }
  return PackCounts(call, on_host);
}

void Local::AddFillsAndTallies(const Request& request, const Plan& plan, std::vector<Move>& moves) {
  for (const Fill& fill : plan.fills) {
    moves.push_back(FillOf(request.outputs[fill.leaf] + fill.offset, fill.bytes,
                           FillValueOf(request.call->leaves[fill.leaf])));
  }
  if (plan.tallies.empty()) return;
  // The previous tallies have been read, because ReadCounts waited for the stream.
  char* const staged = reinterpret_cast<char*>(&readback() + 1);
  const int64_t bytes = request.call->size * sizeof(uint32_t);
  std::memcpy(staged, plan.tallies.data(), kIndexSlots * bytes);
  for (int slot = 0; slot < kIndexSlots; ++slot) {
    moves.push_back(
        CopyOf({staged + slot * bytes}, {reinterpret_cast<char*>(request.tallies[slot])}, bytes));
  }
}

Status Local::Run(std::span<const Move> moves, Stream stream) const {
  constexpr int kWarpsPerBlock = kMoveThreads / kWarp;
  while (!moves.empty()) {
    MoveArguments arguments = {};
    const int64_t tiles = TakeMoves(moves, arguments);
    const int blocks = std::min<int64_t>((tiles + kWarpsPerBlock - 1) / kWarpsPerBlock,
                                         8 * gpu_.multiprocessors());
    if (blocks) JAXCOLL_TRY(Launch(move_kernel_, blocks, kMoveThreads, stream, arguments));
  }
  return {};
}

}  // namespace jaxcoll::cuda
