#include "transport/direct/self_test.h"

namespace jaxcoll::direct {
namespace {

constexpr int64_t kWords = DirectTransport::kTestBytes / 2 / sizeof(uint32_t);
constexpr int64_t kBytes = kWords * sizeof(uint32_t);
constexpr double kTimeoutSeconds = 20;

uint32_t Word(int rank, int round, int64_t i) { return (rank * 2 + round + 1) * (i * 40503 + 1); }

// An allreduce both reads and writes every peer's memory.
Status Round(DirectTransport& transport, Peers& peers, const Request& request, int round) {
  std::vector<uint32_t> words(kWords);
  for (int64_t i = 0; i < kWords; ++i) words[i] = Word(peers.rank(), round, i);
  void* const input = const_cast<std::byte*>(request.inputs[0]);
  JAXCOLL_TRY(peers.Share({}, cuda::CopyNow(input, words.data(), kBytes, request.stream)).status());
  JAXCOLL_TRY(peers.Share({}, transport.Run(request, {}, peers)).status());

  Status status = cuda::CopyNow(words.data(), request.outputs[0], kBytes, request.stream);
  if (status.ok()) status = transport.Poll();
  for (int64_t i = 0; status.ok() && i < kWords; ++i) {
    uint32_t sum = 0;
    for (int rank = 0; rank < peers.size(); ++rank) sum += Word(rank, round, i);
    if (words[i] != sum) status = Status(Code::kFailed, "the self-test's data arrived damaged.");
  }
  return peers.Share({}, status).status();
}

}  // namespace

Status SelfTest(DirectTransport& transport, Peers& peers, cuda::Stream stream, int devices) {
  Call call = {.size = peers.size(), .reduction = Reduction::kSum};
  call.leaves = {{.input_bytes = kBytes, .output_bytes = kBytes, .element = Element::kU32}};
  std::byte* const memory = transport.test_memory();
  const Request request = {.call = &call,
                           .rank = peers.rank(),
                           .inputs = {memory},
                           .outputs = {memory + kBytes},
                           .stream = stream,
                           .devices = devices};
  transport.SetTimeout(kTimeoutSeconds);
  // The second round would show stale values of the first.
  for (int round = 0; round < 2; ++round) {
    if (Status status = Round(transport, peers, request, round); !status.ok()) {
      transport.Abort();
      return status;
    }
  }
  return {};
}

}  // namespace jaxcoll::direct
