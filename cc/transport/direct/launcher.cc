#include "transport/direct/launcher.h"

#include <algorithm>
#include <map>

#include "core/immortal.h"
#include "core/text.h"
#include "cuda/local.h"
#include "transport/direct/faults.h"

namespace jaxcoll::direct {
namespace {

constexpr char kFile[] = "transport/direct/kernels.cu";
// Enough loads in flight to fill the links, while leaving multiprocessors to other streams.
constexpr int kMaxBlocks = 64;
// Up to this many steps, one block is fastest: it need not count finished blocks.
constexpr int64_t kStepsForOneBlock = kWarps;
constexpr int64_t kStepsPerBlock = 4;

struct Launchers {
  std::mutex mutex;
  std::map<cuda::Gpu*, Launcher> by_gpu;
};

// About how many warp steps a rank spends on the leaf.
int64_t Steps(const Call& call, const Leaf& leaf) {
  if (leaf.input_bytes == 0 && leaf.output_bytes == 0) return 0;
  if (call.counted()) {
    return cuda::Tiles(std::max(leaf.input_bytes, leaf.output_bytes)) + call.size * call.slices;
  }
  if (call.reduction != Reduction::kNone) return leaf.input_bytes / call.size / kReduceBytes + 1;
  return cuda::Tiles(call.PieceBytes(leaf)) * (leaf.concat_bytes ? call.size : 1);
}

int Blocks(int64_t steps, int max_blocks) {
  return steps <= kStepsForOneBlock ? 1 : std::min<int64_t>(steps / kStepsPerBlock, max_blocks);
}

template <int kLeaves>
Status LaunchLeaves(void* kernel, const CallArguments& common, const Request& request, size_t first,
                    int max_blocks, bool early) {
  const Call& call = *request.call;
  const auto leaves = std::span(call.leaves).subspan(first, common.leaves);
  int64_t steps = 0;
  for (const Leaf& leaf : leaves) steps += Steps(call, leaf);
  const int blocks = Blocks(steps, max_blocks);
  const int warps = blocks * kWarps;

  Arguments<kLeaves> arguments;
  arguments.call = common;
  int next_warp = 0;
  for (size_t i = 0; i < leaves.size(); ++i) {
    const Leaf& leaf = leaves[i];
    LeafArguments& out = arguments.leaves[i];
    out.input = reinterpret_cast<const char*>(request.inputs[first + i]);
    out.output = reinterpret_cast<char*>(request.outputs[first + i]);
    out.unit_bytes = call.counted() ? leaf.row_bytes : call.PieceBytes(leaf);
    out.output_bytes = leaf.output_bytes;
    if (call.counted()) {
      out.fill = cuda::FillValueOf(leaf);
    } else {
      out.runs = {leaf.split_bytes, leaf.concat_bytes};
    }
    out.first_warp = next_warp;
    out.warps = std::min<int64_t>(Steps(call, leaf), warps);
    out.element = static_cast<unsigned char>(leaf.element);
    out.fills = leaf.fills;
    next_warp = (next_warp + out.warps) % warps;
  }
  return cuda::Launch(kernel, blocks, kThreads, request.stream, arguments, early);
}

Status LaunchTokens(void* kernel, const CallArguments& common, const Request& request,
                    int max_blocks, bool early) {
  const Leaf& leaf = request.call->leaves[0];
  const Tokens& tokens = request.call->tokens;
  TokenArguments arguments = {{common}, request.tokens, tokens.step};
  arguments.call.leaves = 1;
  arguments.count = tokens.count;
  arguments.choices = tokens.choices;
  arguments.capacity = tokens.capacity;
  LeafArguments& out = arguments.leaves[0];
  out.input = reinterpret_cast<const char*>(request.inputs[0]);
  out.output = reinterpret_cast<char*>(request.outputs[0]);
  out.unit_bytes = leaf.row_bytes;
  out.output_bytes = leaf.output_bytes;
  out.element = static_cast<unsigned char>(leaf.element);
  const int64_t rows = std::max(tokens.count * tokens.choices, tokens.capacity);
  return cuda::Launch(kernel, Blocks(rows * cuda::Tiles(leaf.row_bytes), max_blocks), kThreads,
                      request.stream, arguments, early);
}

}  // namespace

Result<Launcher*> Launcher::Of(cuda::Gpu& gpu) {
  Launchers& launchers = Immortal<Launchers>();
  std::lock_guard lock(launchers.mutex);
  Launcher& launcher = launchers.by_gpu[&gpu];
  if (!launcher.table_) JAXCOLL_TRY(launcher.Load(gpu));
  return &launcher;
}

Status Launcher::Load(cuda::Gpu& gpu) {
  const char* const kinds[] = {"jaxcoll_dense", "jaxcoll_reduce", "jaxcoll_counted"};
  for (int kind = 0; kind < std::ssize(kinds); ++kind) {
    JAXCOLL_ASSIGN(kernels_[kind][0], gpu.Kernel(kFile, kinds[kind]));
    JAXCOLL_ASSIGN(kernels_[kind][1], gpu.Kernel(kFile, Cat(kinds[kind], "_tree").c_str()));
  }
  JAXCOLL_ASSIGN(tokens_kernel_, gpu.Kernel(kFile, "jaxcoll_tokens"));
  launches_early_ = gpu.launches_early();
  multiprocessors_ = gpu.multiprocessors();
  JAXCOLL_ASSIGN(gpus_, cuda::CountGpus());
  JAXCOLL_ASSIGN(void* const table, gpu.Variable(kFile, "jaxcoll_bindings"));
  table_ = static_cast<Binding*>(table);
  return {};
}

Result<unsigned> Launcher::Add(const Binding& binding, cuda::Stream stream) {
  std::unique_lock lock(mutex_);
  if (bindings_ == kMaxBindings) {
    return Status(Code::kFailed, Cat("this GPU has joined ", kMaxBindings / 2,
                                     " direct groups, "
                                     "the most that it can. Set JAXCOLL_TRANSPORT=nccl."));
  }
  const unsigned index = bindings_++;
  lock.unlock();
  JAXCOLL_TRY(cuda::CopyNow(table_ + index, &binding, sizeof(binding), stream));
  return index;
}

Status Launcher::Launch(const Request& request, const Address& address) const {
  const Call& call = *request.call;
  CallArguments common = {address.binding_index, address.binding, call.size,      address.tag,
                          call.pattern,          call.route,      call.reduction, call.root};
  if (call.route == Route::kPairs) std::ranges::copy(call.sources, common.sources);
  common.alarm = call.alarm.empty() ? 0 : NumberAlarm(call.alarm);
  common.all_or_nothing = request.launches_first;
  common.input_rows = call.input_rows;
  common.output_rows = call.output_rows;
  common.slices = call.slices;
  std::ranges::copy(request.indices, common.indices);
  std::ranges::copy(request.tallies, common.tallies);

  // Devices that share a GPU wait for each other on it, so all their kernels must fit at once.
  // An even number of blocks measures faster.
  const int sharing = (request.devices + gpus_ - 1) / gpus_;
  const int max_blocks = std::clamp(multiprocessors_ / sharing / 2 * 2, 1, kMaxBlocks);
  // While a rank's next blocks wait for their turn, there must still be room for a late one's.
  // In a graph it gains nothing.
  const bool early =
      launches_early_ && !address.tag && (sharing - 1) * (max_blocks + 1) < multiprocessors_;
  if (call.pattern == Pattern::kTokens) {
    return LaunchTokens(tokens_kernel_, common, request, max_blocks, early);
  }
  void* const* kernels = kernels_[call.counted() ? 2 : call.reduction != Reduction::kNone];
  size_t first = 0;
  do {
    common.leaves = std::min<size_t>(call.leaves.size() - first, kManyLeaves);
    JAXCOLL_TRY(
        common.leaves <= kFewLeaves
            ? LaunchLeaves<kFewLeaves>(kernels[0], common, request, first, max_blocks, early)
            : LaunchLeaves<kManyLeaves>(kernels[1], common, request, first, max_blocks, early));
    first += common.leaves;
  } while (first < call.leaves.size());
  return {};
}

}  // namespace jaxcoll::direct
