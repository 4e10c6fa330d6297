#include "control/processes/process_channel.h"

#include "control/processes/matching.h"
#include "control/processes/proposals.h"
#include "control/processes/survey.h"
#include "control/verdict.h"
#include "core/wire.h"

namespace jaxcoll::processes {
namespace {

bool HeadersAgree(const Round& round) {
  return std::ranges::all_of(round.proposals, [&](const Proposal& proposal) {
    return proposal.header == round.proposals[0].header;
  });
}

Status Damaged() { return Status(Code::kFailed, "a rank's proposal arrived damaged."); }

}  // namespace

ProcessChannel::ProcessChannel(std::unique_ptr<Member> member, std::string group, bool drives_gpu,
                               ProcessChannel* world)
    : member_(std::move(member)),
      group_(std::move(group)),
      world_(world),
      split_(world ? world->rounds_ : 0),
      watchdog_(*member_, group_, drives_gpu),
      notes_(*member_),
      cycles_(*member_, notes_) {}

void ProcessChannel::Begin(int64_t number, const std::shared_ptr<const Label>& label,
                           const std::string* name, Duration slack) {
  number_ = number;
  watchdog_.Begin(number, label, name, slack);
  // A counted call waits for its device before it posts.
  watchdog_.Enter(Phase::kMoving);
}

Cycles::Wait ProcessChannel::Describe(const Label& label, bool any_thread, int64_t round,
                                      std::vector<int> peers) const {
  return {
      Cat("rank ", rank(), " waits in ", NameCall(group_, number_, label), ": ", label.description),
      steps_.aside()->thread, any_thread, round, std::move(peers)};
}

// This host's ranks that have not posted the round, and the next ones towards the other hosts.
std::vector<int> ProcessChannel::WayToAbsent() const {
  const Roster& roster = member_->roster();
  std::vector<int> peers;
  for (int peer : roster.locals()) {
    const bool posted = member_->host_segment().rank_slot(roster.place(peer)).rounds() >= rounds_;
    const bool leads_on = roster.hosts().size() > 1 && peer == roster.locals()[0];
    if (peer != rank() && (!posted || leads_on)) peers.push_back(peer);
  }
  if (!roster.leads()) return peers;
  for (int child : roster.children()) peers.push_back(child);
  if (const std::optional<int> parent = roster.parent()) peers.push_back(*parent);
  return peers;
}

void ProcessChannel::ShowWait(const ProcessChannel& group, const Label& label) {
  const std::string call = Cat(Clip(label.description, 160), " on ", group.group_);
  Begin(kUnnumbered - ++waits_, std::make_shared<const Label>(Label{call, label.source}));
  member_->rank_slot().activity.SetSplit(group.split_);
  watchdog_.Enter(Phase::kMatching);
}

void ProcessChannel::EndShownWait() {
  Finish();
  member_->rank_slot().activity.SetSplit(0);
}

template <typename Ready>
Status ProcessChannel::Wait(const Proposal& mine, Ready ready) {
  std::optional<Standstill> standstill;
  const Status waited = watchdog_.Wait(ready, [&]() -> Status {
    if (world_ && !standstill) {
      world_->ShowWait(*this, *mine.label);
      standstill.emplace(world_->member());
    }
    if (world_) JAXCOLL_TRY(standstill->Check());
    TurnAwayMessages(*member_, notes_, mine);
    cycles_.Attend(
        [&] { return Describe(*mine.label, !mine.stamp.thread, rounds_, WayToAbsent()); });
    const std::optional<Farewell> farewell = member_->FirstFarewell();
    return farewell && farewell->rounds < rounds_ ? Departed(farewell->rank, farewell->how)
                                                  : Status();
  });
  cycles_.Finish();
  if (standstill) world_->EndShownWait();
  return waited;
}

Result<std::shared_ptr<const Round>> ProcessChannel::Post(Proposal mine) {
  JAXCOLL_TRY(member_->Ended());
  const Roster& roster = member_->roster();
  const HostSegment& host_segment = member_->host_segment();
  ++rounds_;
  steps_.Sign(mine);
  EncodeProposal(mine, encoded_);
  member_->rank_slot().proposal(rounds_).Write(rounds_, encoded_);
  watchdog_.Enter(Phase::kAgreeing);

  const int places = std::ssize(roster.locals());
  int posted = 0;
  const auto all_posted = [&] {
    while (posted < places && host_segment.rank_slot(posted).proposal(rounds_).number() == rounds_)
      ++posted;
    return posted == places;
  };
  // The last to post sees that it is, and wakes those who wait for that.
  std::optional<Bundle> bundle;
  if (roster.hosts().size() == 1) {
    if (all_posted()) {
      host_segment.RingAll();
    } else {
      JAXCOLL_TRY(Wait(mine, all_posted));
    }
  } else if (roster.leads()) {
    JAXCOLL_TRY(Wait(mine, all_posted));
    JAXCOLL_ASSIGN(bundle, Gather(mine));
  } else {
    if (all_posted()) host_segment.rank_slot(0).doorbell.Ring();
    JAXCOLL_TRY(Wait(mine, [&] { return host_segment.bundle().number() == rounds_; }));
    bundle = wire::Decode<Bundle>(host_segment.bundle().Read());
    if (!bundle) return member_->End(Damaged());
  }
  watchdog_.Enter(Phase::kMoving);

  if (round_.use_count() != 1) {
    round_ = std::make_shared<Round>(Round{group_, 0, std::vector<Proposal>(size())});
  }
  round_->number = number_;
  const Bundle* source = bundle ? &*bundle : nullptr;
  if (!Read(source, false, *round_)) return member_->End(Damaged());
  const bool in_step = steps_.Admit(*round_);
  if (!(in_step && HeadersAgree(*round_)) && !Read(source, true, *round_)) {
    return member_->End(Damaged());
  }
  round_->out_of_step = in_step ? Status() : steps_.Condemn(*round_);
  return std::shared_ptr<const Round>(round_);
}

Result<Bundle> ProcessChannel::Gather(const Proposal& mine) {
  const Roster& roster = member_->roster();
  const HostSegment& host_segment = member_->host_segment();
  const auto receive = [&](int peer) -> Result<Bundle> {
    std::optional<Bundle> bundle;
    JAXCOLL_TRY(
        Wait(mine, [&] { return bundle || (bundle = member_->inbox().Take<Bundle>(peer)); }));
    return std::move(*bundle);
  };

  std::vector<Variant> variants;
  for (int rank : roster.locals()) {
    const auto& letter = host_segment.rank_slot(roster.place(rank)).proposal(rounds_);
    variants.push_back({{rank, rank + 1}, std::string(letter.Read())});
  }
  for (int child : roster.children()) {
    JAXCOLL_ASSIGN(Bundle theirs, receive(child));
    std::ranges::move(theirs.variants, std::back_inserter(variants));
  }
  Bundle bundle = Merge(variants);
  if (const int64_t bytes = wire::Encode(bundle).size(); bytes >= kMaxFrameBytes) {
    return member_->End(Status(
        Code::kUsage, Cat("the ranks' counts come to ", bytes, " bytes, and the limit is ",
                          kMaxFrameBytes, ". Split the call into several with fewer slices.")));
  }
  if (const std::optional<int> parent = roster.parent()) {
    member_->network().Send(*parent, bundle);
    JAXCOLL_ASSIGN(bundle, receive(*parent));
  }
  for (int child : roster.children()) member_->network().Send(child, bundle);
  if (roster.locals().size() > 1) {
    host_segment.bundle().Write(rounds_, wire::Encode(bundle));
    host_segment.RingAll();
  }
  return bundle;
}

bool ProcessChannel::Read(const Bundle* bundle, bool with_labels, Round& round) const {
  if (bundle) return Unbundle(*bundle, with_labels, round.proposals);
  for (int rank = 0; rank < std::ssize(round.proposals); ++rank) {
    const std::string_view bytes = member_->host_segment().rank_slot(rank).proposal(rounds_).Read();
    if (!DecodeProposal(bytes, with_labels, round.proposals[rank])) return false;
  }
  return true;
}

Outcome ProcessChannel::Deliver(const Request& request, Transport& transport, Status refusal) {
  const Call& call = *request.call;
  if (Status cause = member_->Ended(); !cause.ok()) return Fatal(cause);
  if (refusal.ok()) refusal = transport.Offer(request);
  Matching matching(*member_, notes_, steps_, call, std::move(refusal));
  watchdog_.Enter(Phase::kMatching);
  const auto attend = [&] {
    cycles_.Attend([&] { return Describe(*call.label, true, 0, matching.Awaited()); });
    return matching.Attend();
  };
  const Status waited = watchdog_.Wait([&] { return matching.Advance(); }, attend);
  cycles_.Finish();
  if (!waited.ok()) return Fatal(waited);
  watchdog_.Enter(Phase::kMoving);

  if (matching.astray()) steps_.GoAstray();
  Plan plan = PlanStatic(call, request.rank);
  const Status& fault = matching.fault();
  if (!fault.ok()) {
    const auto refused = [&](const Segment& segment) { return !matching.Agreed(segment.peer); };
    std::erase_if(plan.sends, refused);
    std::erase_if(plan.recvs, refused);
  }
  if (!plan.sends.empty() || !plan.recvs.empty()) {
    if (Status moved = transport.Run(request, plan, *this); !moved.ok()) {
      return Fatal(moved);
    }
  }
  if (const Status& clash = matching.clash(); !clash.ok()) {
    // This call stands in for the collective that it has missed, so that all ranks raise.
    const Result<std::shared_ptr<const Round>> round = Post({{}, call.label, {}, clash});
    return round.ok() ? Outcome{JudgeHeaders(**round)} : Outcome{round.status(), false};
  }
  if (fault.ok()) return {};
  return {fault.Within(NameCall(group_, number_, *call.label),
                       Cat("\nThese ranks sent each other no data. ",
                           matching.astray() ? kHowToResync : "The group is still usable."))};
}

}  // namespace jaxcoll::processes
