// The `direct` transport: GPUs of one process that can use each other's memory. All ranks run one
// program, so a call has the same shapes on each.
#pragma once

#include <memory>

#include "core/transport.h"
#include "cuda/local.h"
#include "transport/direct/launcher.h"

namespace jaxcoll::direct {

class DirectTransport final : public Transport {
 public:
  // All ranks call it, and get the same verdict. `xla_memory` is any address that XLA allocated on
  // this rank's GPU.
  static Result<std::unique_ptr<DirectTransport>> Create(Peers& peers,
                                                         std::shared_ptr<cuda::Local> local,
                                                         cuda::Stream stream,
                                                         const void* xla_memory);

  explicit DirectTransport(std::shared_ptr<cuda::Local> local) : local_(std::move(local)) {}

  std::string_view name() const override { return "direct"; }
  bool PlansOnDevice(const Call&) const override { return true; }
  Result<std::vector<int64_t>> ReadCounts(const Request& request) override;
  Status Run(const Request& request, const Plan&, Peers&) override;
  Status Poll() override;
  void Abort() override;

  // Whether the kernel finds all that CheckCounts would raise for.
  static bool JudgesCounts(const Call& call);

  // For the kernels of captured calls. They have mailboxes of their own, because the host cannot
  // order them with the others.
  Status WriteCapturedBinding(unsigned* destination, cuda::Stream stream) const;

  // Device memory for the self-test. It is kept, because freeing it would wait for the GPU.
  static constexpr size_t kTestBytes = 512 << 10;
  std::byte* test_memory() const { return static_cast<std::byte*>(memory_.get()); }

  // Any thread may call these three.
  Signals& signals() const { return *signals_; }
  void SetTimeout(double seconds);
  // Whether a kernel of this rank has been waiting for a while.
  bool Waiting() const;

 private:
  struct Card;

  Status Allocate(Card& card, int rank, cuda::Stream stream);
  Status Connect(const std::vector<Card>& cards, cuda::Stream stream);

  const std::shared_ptr<cuda::Local> local_;
  Launcher* launcher_ = nullptr;
  int rank_ = 0;
  int size_ = 0;
  cuda::Handle memory_;       // For the self-test, and then the mailboxes.
  cuda::Handle own_signals_;  // Rank 0's serve the group, so all ranks must be destroyed together.
  Signals* signals_ = nullptr;
  unsigned bindings_[2] = {};
};

}  // namespace jaxcoll::direct
