// The control channel of a group whose ranks are in several processes. On a host, proposals go
// through the host segment. The leaders bundle them, pass them up their tree, and pass the whole
// down again.
#pragma once

#include <memory>
#include <string>

#include "control/control_channel.h"
#include "control/perform.h"
#include "control/processes/cycles.h"
#include "control/processes/member.h"
#include "control/processes/notes.h"
#include "control/processes/watchdog.h"
#include "control/steps.h"

namespace jaxcoll::processes {

constexpr int64_t kUnnumbered = -1;

class ProcessChannel final : public ControlChannel {
 public:
  // `group` is its name in messages. A group of a mesh has a `world`, which the same thread uses.
  ProcessChannel(std::unique_ptr<Member> member, std::string group, bool drives_gpu,
                 ProcessChannel* world = nullptr);

  int rank() const override { return member_->roster().rank(); }
  int size() const override { return member_->roster().size(); }
  Status Health() override { return watchdog_.Health(); }
  void AllowSetUp(std::chrono::seconds least, const char* advice) override {
    watchdog_.AllowSetUp(least, advice);
  }

  // Any thread.
  Member& member() const { return *member_; }
  Steps& steps() { return steps_; }
  Cycles& cycles() { return cycles_; }
  Status Blame(const Status& timeout) { return watchdog_.Blame(timeout); }

  // These enclose every call. `number` is the call's in the history, 0 for set-up, or
  // kUnnumbered. `name` and `slack` are as for Team::Confer.
  void Begin(int64_t number, const std::shared_ptr<const Label>& label,
             const std::string* name = nullptr, Duration slack = {});
  // In place of Begin, for work that is no call.
  void Resume() { watchdog_.Resume(); }
  void Finish() { watchdog_.Finish(); }

  Result<std::shared_ptr<const Round>> Post(Proposal mine) override;

  // What Perform is to a collective, for kMessages. If the outcome is usable, the two ends of a
  // pair got the same status, and every pair that agreed has moved its data.
  Outcome Deliver(const Request& request, Transport& transport, Status refusal = {});

 private:
  void ShowWait(const ProcessChannel& group, const Label& label);
  void EndShownWait();
  template <typename Ready>
  Status Wait(const Proposal& mine, Ready ready);
  Cycles::Wait Describe(const Label& label, bool any_thread, int64_t round,
                        std::vector<int> peers) const;
  std::vector<int> WayToAbsent() const;
  Result<Bundle> Gather(const Proposal& mine);
  bool Read(const Bundle* bundle, bool with_labels, Round& round) const;

  const std::unique_ptr<Member> member_;
  const std::string group_;
  ProcessChannel* const world_;
  const int64_t split_;  // The world's rounds when it made this group and its siblings.
  Watchdog watchdog_;
  Notes notes_;
  Steps steps_;
  Cycles cycles_;

  int64_t number_ = 0;
  int64_t rounds_ = 0;
  int64_t waits_ = 0;  // That its groups have shown here.
  // Kept between calls for their memory.
  std::string encoded_;
  std::shared_ptr<Round> round_;
};

}  // namespace jaxcoll::processes
