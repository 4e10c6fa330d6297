// The board of a group whose ranks are in several processes. On a host, proposals go through the
// room. The leaders bundle them, pass them up their tree, and pass the whole down again.
#pragma once

#include <memory>
#include <string>

#include "control/board.h"
#include "control/perform.h"
#include "control/processes/member.h"
#include "control/processes/notes.h"
#include "control/processes/watchdog.h"

namespace jaxcoll::processes {

class ProcessBoard final : public Board {
 public:
  // `group` is its name in messages.
  ProcessBoard(std::unique_ptr<Member> member, std::string group);

  int rank() const override { return member_->roster().rank(); }
  int size() const override { return member_->roster().size(); }
  Status Health() override { return watchdog_.Health(); }
  std::chrono::milliseconds timeout() const override { return member_->patience().timeout; }

  // Any thread.
  Member& member() const { return *member_; }
  Status Blame(const Status& timeout) { return watchdog_.Blame(timeout); }

  // These enclose every call. `number` is the call's in the history, or 0 for set-up.
  void Begin(int64_t number, const std::shared_ptr<const Label>& label);
  void Finish() { watchdog_.Finish(); }

  Result<std::shared_ptr<const Round>> Post(Proposal mine) override;

  // What Perform is to a collective, for kMessages. If the outcome is usable, the two ends of a
  // pair got the same status, and every pair that agreed has moved its data.
  Outcome Deliver(const Request& request, Transport& transport, Status refusal = {});

 private:
  template <typename Ready>
  Status Wait(const Proposal& mine, Ready ready);
  Result<Bundle> Gather(const Proposal& mine);
  bool Read(const Bundle* bundle, bool with_labels, Round& round) const;

  const std::unique_ptr<Member> member_;
  const std::string group_;
  Watchdog watchdog_;
  Notes notes_;

  int64_t number_ = 0;
  int64_t rounds_ = 0;
  // Kept between calls for their memory.
  std::string encoded_;
  std::shared_ptr<Round> round_;
};

}  // namespace jaxcoll::processes
