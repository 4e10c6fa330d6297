#include "transport/direct/self_test.h"

#include <chrono>
#include <thread>

namespace jaxcoll::direct {
namespace {

uint32_t TestWord(int rank, int round, int64_t i) {
  return (rank * 4 + round + 1) * (i * 40503 + 1);
}

Status AwaitTest(DirectTransport& transport, Peers& peers, cuda::Stream stream) {
  JAXCOLL_TRY(transport.Mark(stream));
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(20);
  while (std::chrono::steady_clock::now() < deadline) {
    JAXCOLL_ASSIGN(const bool reached, transport.Reached());
    if (reached) return {};
    JAXCOLL_TRY(peers.Health());
    std::this_thread::yield();
  }
  return Status(Code::kFailed, "the self-test's data has not arrived in 20 s.");
}

// An allreduce both reads and writes every peer's memory.
Status Round(DirectTransport& transport, Peers& peers, cuda::Stream stream, int round,
             int64_t bytes) {
  const Call call = {.size = peers.size(),
                     .leaves = {{bytes, bytes, 0, 0, Element::kU32}},
                     .reduction = Reduction::kSum};
  auto* const memory =
      reinterpret_cast<std::byte*>(transport.memory().mailbox(peers.rank())->test_bytes);
  Request request = {&call, peers.rank(), {memory}, {memory + bytes}};
  request.stream = stream;

  std::vector<uint32_t> words(bytes / sizeof(uint32_t));
  for (size_t i = 0; i < words.size(); ++i) words[i] = TestWord(peers.rank(), round, i);
  JAXCOLL_TRY(peers.Share({}, cuda::CopyNow(memory + bytes, words.data(), bytes, stream)).status());
  // As in a program, the GPU writes the input just before the call, and the host does not wait.
  const auto launch = [&]() -> Status {
    JAXCOLL_CUDA(MemcpyAsync, memory, memory + bytes, bytes, stream);
    return transport.Run(request, {}, peers);
  };
  JAXCOLL_TRY(peers.Share({}, launch()).status());

  Status status = AwaitTest(transport, peers, stream);
  if (status.ok()) status = cuda::CopyNow(words.data(), memory + bytes, bytes, stream);
  for (size_t i = 0; status.ok() && i < words.size(); ++i) {
    uint32_t sum = 0;
    for (int rank = 0; rank < peers.size(); ++rank) sum += TestWord(rank, round, i);
    if (words[i] != sum) status = Status(Code::kFailed, "the self-test's data arrived damaged.");
  }
  return peers.Share({}, status).status();
}

}  // namespace

Status SelfTest(DirectTransport& transport, Peers& peers, cuda::Stream stream) {
  // Each protocol twice, since the second time would show stale values of the first.
  const int64_t small = 4096, large = kOneWayBytes / peers.size() / 16 * 16 + 16;
  int round = 0;
  for (const int64_t bytes : {small, large, small, large}) {
    JAXCOLL_TRY(Round(transport, peers, stream, round++, bytes));
  }
  return {};
}

}  // namespace jaxcoll::direct
