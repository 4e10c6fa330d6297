// One end's links to its peers. One thread at a time calls Poll or Drain, and any thread the rest.
#pragma once

#include <atomic>
#include <functional>
#include <list>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "control/processes/frames.h"
#include "control/processes/link.h"

namespace jaxcoll::processes {

class Network {
 public:
  // A frame, or else the loss of the last link to a peer. Frames that were sent with Send arrive in
  // order, and before the loss.
  struct Event {
    int peer;
    std::optional<Frame> frame;
    std::string why_lost;
    bool acknowledged = false;  // See Link.
  };

  struct Options {
    Secret secret;
    // An anonymous end with a listener numbers its peers in their order of arrival.
    int self = kAnonymous;
    Socket listener;
    std::map<int, Address> addresses;  // Of the peers that it may dial.
    Duration timeout;                  // A silent host is given up well within this.
  };

  static Result<std::unique_ptr<Network>> Create(Options options);
  Network(Options options, Descriptor waker);

  // These two dial the peer if there is no link to it.
  void Connect(int peer);
  void Send(int peer, const Frame& frame);
  // On every link, but for those to `except`.
  void Broadcast(const Frame& frame, std::optional<int> except = {});

  // Waits for events, or for Wake.
  std::vector<Event> Poll(Duration wait);
  void Wake();

  // Stops listening and ends every link. It waits a little for the peers that `matter` to read
  // what was sent, since closing a socket may discard that.
  void Drain(const std::function<bool(int peer)>& matter);

  // This end's address on its link to the peer.
  Address AddressToward(int peer);
  int64_t frames_sent() const { return frames_sent_; }

 private:
  struct Entry {
    Link link;
    std::optional<int> peer;  // Set once it is dialed or proven.
  };

  Link* FindOrDial(int peer);
  void AcceptAll(std::vector<Event>& events);
  void Pump(Entry& entry, std::vector<Event>& events);
  void RemoveClosed(std::vector<Event>& events);

  const Descriptor waker_;
  std::atomic<int64_t> frames_sent_ = 0;  // Publishes only its own value.

  std::mutex mutex_;
  Options options_;
  std::list<Entry> entries_;  // Oldest first. Only Poll and Drain remove any.
  std::map<int, Link*> routes_;
  int arrivals_ = 0;
  Clock::time_point accept_after_;
};

}  // namespace jaxcoll::processes
