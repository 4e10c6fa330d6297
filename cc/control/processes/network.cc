#include "control/processes/network.h"

#include <poll.h>
#include <sys/eventfd.h>

#include <algorithm>

#include "core/log.h"

namespace jaxcoll::processes {
namespace {

constexpr int kMaxStrays = 64;
constexpr Duration kDrainTime = 2s;

Duration SilenceFor(Duration timeout) { return std::clamp<Duration>(timeout / 2, 1s, 120s); }

}  // namespace

Result<std::unique_ptr<Network>> Network::Create(Options options) {
  Descriptor waker(eventfd(0, EFD_NONBLOCK | EFD_CLOEXEC));
  if (!waker.valid()) {
    return Status(Code::kFailed,
                  Cat("could not make an eventfd: ", ErrorText(), ". Check `ulimit -n`."));
  }
  return std::make_unique<Network>(std::move(options), std::move(waker));
}

Network::Network(Options options, Descriptor waker)
    : waker_(std::move(waker)), options_(std::move(options)) {}

void Network::Wake() { eventfd_write(waker_.get(), 1); }

Link* Network::FindOrDial(int peer) {
  if (const auto route = routes_.find(peer); route != routes_.end()) return route->second;
  const auto address = options_.addresses.find(peer);
  if (address == options_.addresses.end()) return nullptr;
  entries_.push_back(
      {Link(options_.secret, options_.self, peer, address->second, SilenceFor(options_.timeout)),
       peer});
  Wake();
  return routes_[peer] = &entries_.back().link;
}

void Network::Connect(int peer) {
  std::lock_guard lock(mutex_);
  FindOrDial(peer);
}

void Network::Send(int peer, const Frame& frame) {
  const std::string bytes = EncodeFrame(frame);
  std::lock_guard lock(mutex_);
  Link* link = FindOrDial(peer);
  if (!link) return;
  link->Send(bytes);
  ++frames_sent_;
  if (link->wants_to_write()) Wake();
}

void Network::Broadcast(const Frame& frame, std::optional<int> except) {
  const std::string bytes = EncodeFrame(frame);
  std::lock_guard lock(mutex_);
  for (Entry& entry : entries_) {
    if (!entry.peer || entry.peer == except) continue;
    entry.link.Send(bytes);
    ++frames_sent_;
    if (entry.link.wants_to_write()) Wake();
  }
}

Address Network::AddressToward(int peer) {
  std::lock_guard lock(mutex_);
  const Link* link = FindOrDial(peer);
  return link && link->socket().valid() ? link->socket().address() : Address::Loopback();
}

std::vector<Network::Event> Network::Poll(Duration wait) {
  std::unique_lock lock(mutex_);
  const bool accepts = Clock::now() >= accept_after_;
  std::vector<pollfd> watched = {{waker_.get(), POLLIN},
                                 {accepts ? options_.listener.get() : -1, POLLIN}};
  for (const auto& [link, peer] : entries_) {
    const short wanted = POLLIN | (link.wants_to_write() ? POLLOUT : 0);
    watched.push_back({link.socket().get(), wanted});
    if (link.closed()) wait = 0ms;
  }
  lock.unlock();
  poll(watched.data(), watched.size(), std::max(wait, 0ms).count());
  lock.lock();

  std::vector<Event> events;
  eventfd_t ignored;
  if (watched[0].revents) eventfd_read(waker_.get(), &ignored);
  auto entry = entries_.begin();
  for (size_t i = 2; i < watched.size(); ++i, ++entry) {
    if (watched[i].revents) Pump(*entry, events);
  }
  if (watched[1].revents) AcceptAll(events);
  RemoveClosed(events);
  return events;
}

void Network::AcceptAll(std::vector<Event>& events) {
  // Bounded, so that a flood of strays cannot starve the members.
  for (int i = 0; i < kMaxStrays; ++i) {
    Socket socket = options_.listener.Accept();
    if (!socket.valid()) {
      if (errno != EMFILE && errno != ENFILE) break;
      if (accept_after_ == Clock::time_point()) {
        Log(Level::kWarning, "cannot accept a rank: too many open files. Raise `ulimit -n`.");
      }
      accept_after_ = Clock::now() + 100ms;
      break;
    }
    entries_.push_back(
        {Link(options_.secret, options_.self, std::move(socket), SilenceFor(options_.timeout))});
    Pump(entries_.back(), events);
  }
  const auto stray = [](const Entry& entry) { return entry.link.stray(); };
  int64_t strays = std::ranges::count_if(entries_, stray);
  entries_.remove_if([&](const Entry& entry) { return stray(entry) && strays-- > kMaxStrays; });
}

void Network::Pump(Entry& entry, std::vector<Event>& events) {
  const std::vector<std::string> frames = entry.link.Pump();
  if (!entry.peer && entry.link.proven()) {
    const int peer = options_.self == kAnonymous ? arrivals_++ : entry.link.peer();
    if (options_.self != kAnonymous && !options_.addresses.contains(peer)) {
      return entry.link.Finish();
    }
    entry.peer = peer;
    routes_.try_emplace(peer, &entry.link);
  }
  for (const std::string& bytes : frames) {
    std::optional<Frame> frame = DecodeFrame(bytes);
    if (!frame) {
      events.push_back({*entry.peer, {}, "it sent a damaged message", /*acknowledged=*/true});
      return entry.link.Finish();
    }
    events.push_back({*entry.peer, std::move(frame)});
  }
}

void Network::RemoveClosed(std::vector<Event>& events) {
  for (auto entry = entries_.begin(); entry != entries_.end();) {
    if (!entry->link.closed()) {
      ++entry;
      continue;
    }
    const Entry dead = std::move(*entry);
    entry = entries_.erase(entry);
    if (!dead.peer) continue;
    // Two ranks that dial each other at once have two links, and the other may hold frames yet.
    const auto other = std::ranges::find_if(entries_, [&](const Entry& candidate) {
      return options_.self != kAnonymous && candidate.link.peer() == dead.peer;
    });
    if (other != entries_.end()) {
      other->peer = dead.peer;
      routes_[*dead.peer] = &other->link;
    } else {
      routes_.erase(*dead.peer);
      events.push_back({*dead.peer, {}, dead.link.why_closed(), dead.link.acknowledged()});
    }
  }
}

void Network::Drain(const std::function<bool(int peer)>& matter) {
  const auto deadline = Clock::now() + kDrainTime;
  std::unique_lock lock(mutex_);
  options_.listener = {};
  options_.addresses.clear();
  entries_.remove_if([](const Entry& entry) { return !entry.peer; });
  for (Entry& entry : entries_) entry.link.Finish();
  const auto waits = [&](const Entry& entry) { return matter(*entry.peer); };
  while (std::ranges::any_of(entries_, waits) && Clock::now() < deadline) {
    lock.unlock();
    Poll(100ms);
    lock.lock();
  }
  routes_.clear();
  entries_.clear();
}

}  // namespace jaxcoll::processes
