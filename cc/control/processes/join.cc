#include "control/processes/join.h"

#include "control/interrupt.h"
#include "control/processes/network.h"
#include "control/processes/unique_id.h"
#include "core/log.h"
#include "core/wire.h"

namespace jaxcoll::processes {
namespace {

// The rendezvous keeps the time, as it knows who is missing. This is for when it has stopped.
constexpr Duration kRendezvousGrace = 2s;

const char* AddressAdvice(const UniqueId& id) {
  if (id.machine != 0) return "";
  return " If this host cannot reach that address, set JAXCOLL_HOST or NCCL_SOCKET_IFNAME for rank "
         "0, or give unique_id another host=.";
}

Status Unreachable(const UniqueId& id, const Network::Event& loss) {
  if (loss.acknowledged) {
    return Status(Code::kPeerLost,
                  Cat("Communicator: lost the process that made the unique id (", loss.why_lost,
                      "). It must live until all ranks have joined, and an id serves one group."));
  }
  return Status(Code::kUsage,
                Cat("Communicator: nobody accepts this unique id at ", id.address.ToString(), " (",
                    loss.why_lost,
                    "). Its ranks have all joined already, or the process that made it has ended "
                    "or cannot be reached. Make a new id for each communicator.",
                    AddressAdvice(id)));
}

Result<Admission> AwaitAdmission(Network& network, const UniqueId& id, Duration timeout) {
  const auto start = Clock::now();
  while (Clock::now() - start < timeout + kRendezvousGrace) {
    for (Network::Event& event : network.Poll(100ms)) {
      if (!event.frame) return Unreachable(id, event);
      Frame& frame = *event.frame;
      if (auto* admission = std::get_if<Admission>(&frame)) return std::move(*admission);
      if (auto* failure = std::get_if<Failure>(&frame); failure && !failure->status.ok()) {
        return failure->status;
      }
      if (auto* warning = std::get_if<Warning>(&frame)) {
        Log(Level::kWarning, "Communicator: " + warning->text);
      }
    }
    if (Interrupted(start)) {
      return Status(Code::kAborted, "Communicator: interrupted while the ranks were joining.");
    }
  }
  return Status(Code::kTimeout,
                Cat("Communicator: the process that made the unique id, at ", id.address.ToString(),
                    ", has not answered in ", InSeconds(timeout), ". Check that it is running.",
                    AddressAdvice(id)));
}

}  // namespace

Result<Ticket> Join(std::string_view unique_id, int64_t size, int64_t rank, Patience patience,
                    Status refusal) {
  JAXCOLL_ASSIGN(const UniqueId id, UniqueId::Decode(unique_id));
  const uint64_t machine = ThisMachine();
  if (id.machine != 0 && id.machine != machine) {
    return Status(Code::kUsage,
                  "Communicator: this unique id is local to another host, container or user. For a "
                  "job that spans them, make it with jaxcoll.unique_id(host=...).");
  }
  JAXCOLL_ASSIGN(const std::unique_ptr<Network> network,
                 Network::Create({.secret = id.secret,
                                  .addresses = {{kAnonymous, id.address}},
                                  .timeout = patience.timeout}));
  // The route to the id's host shows which of this machine's addresses its peers can reach.
  Result<Socket> listener = Socket::Listen(network->AddressToward(kAnonymous));
  Applicant applicant = {size, rank, patience.timeout.count(), patience.warning.count()};
  applicant.refusal = refusal.ok() ? listener.status() : refusal;
  if (listener.ok()) applicant.contact = {listener->address(), machine};
  network->Send(kAnonymous, Application{.applicant = wire::Encode(applicant)});

  Result<Admission> admission = AwaitAdmission(*network, id, patience.timeout);
  // This rank's own fault says more than whatever else went wrong.
  if (const Status& fault = applicant.refusal; !fault.ok()) {
    const bool in_range = rank >= 0 && rank < size;
    return Status(fault.code(), "Communicator: " + fault.message(),
                  std::vector<int>(in_range, static_cast<int>(rank)));
  }
  JAXCOLL_TRY(admission.status());
  if (std::ssize(admission->contacts) != size || rank < 0 || rank >= size) {
    return Status(Code::kFailed, "Communicator: the list of ranks arrived damaged.");
  }
  return Ticket{Sign(id.secret, "admitted" + wire::Encode(admission->salt)), static_cast<int>(rank),
                std::move(admission->contacts), std::move(*listener)};
}

}  // namespace jaxcoll::processes
