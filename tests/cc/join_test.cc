#include <malloc.h>
#include <sys/socket.h>

#include <filesystem>
#include <fstream>

#include "calls.h"
#include "control/processes/rendezvous.h"
#include "control/processes/unique_id.h"
#include "core/wire.h"
#include "expect.h"
#include "groups.h"

namespace jaxcoll::testing {

using enum Code;

struct Claim {
  int64_t size, rank;
  Status refusal;
};

// They arrive at once, so that each order gets its turn over time.
void AllFail(const std::vector<Claim>& claims, Code code, const char* part,
             Duration timeout = 20s) {
  const std::string id = *MakeUniqueId({});
  OnThreads(claims.size(), [&](int i) {
    EXPECT_TRUE(
        Fails(Join(id, claims[i].size, claims[i].rank, {timeout}, claims[i].refusal), code, part));
  });
}

TEST(JoinTest, EveryRankHearsOfBadInput) {
  AllFail({{3, 0}, {3, 1}, {3, 3}}, kUsage, "rank=3 is out of range for nranks=3");
  AllFail({{2, -1}, {2, 1}}, kUsage, "rank=-1 is out of range");
  AllFail({{3, 0}, {3, 1}, {3, 1}}, kUsage, "rank 1 is taken twice");
  AllFail({{3, 0}, {3, 1}, {4, 2}}, kMismatch, "nranks=4");
  AllFail({{2, 0}, {0, 1}}, kUsage, "nranks=0");
  AllFail({{2, 0}, {2, 1, Status(kUsage, "no such device")}}, kUsage, "no such device");
  AllFail({{4, 0}, {4, 2}}, kTimeout, "ranks 1, 3 of 4 have not joined after 0.5 s", 500ms);
}

TEST(JoinTest, RanksThatComeAfterTheFailureHearOfIt) {
  const std::pair<Claim, const char*> faults[] = {
      {{3, 5}, "rank=5"},
      {{1, 2}, "rank=2 is out of range for nranks=1"},
      {{0, 2}, "nranks=0"},
      {{-1, 2, Status(kUsage, "nranks='three'")}, "nranks='three'"},
  };
  for (const auto& [claim, part] : faults) {
    const std::string id = *MakeUniqueId({});
    EXPECT_TRUE(Fails(Join(id, claim.size, claim.rank, {}, claim.refusal), kUsage, part));
    for (int rank : {0, 1}) {
      std::this_thread::sleep_for(100ms);
      EXPECT_TRUE(Fails(Join(id, 3, rank, {}), kUsage, part));
    }
  }
}

TEST(JoinTest, AnIdServesOneGroupUnlessItIsReusable) {
  const std::string once = *MakeUniqueId({}), reusable = *MakeUniqueId({}, true);
  EXPECT_TRUE(IsOk(Join(once, 1, 0, {})));
  EXPECT_TRUE(Fails(Join(once, 1, 0, {}), kUsage, "a new id"));
  for (int size : {2, 3})
    OnThreads(size, [&](int rank) { EXPECT_TRUE(IsOk(Join(reusable, size, rank, {}))); });
}

TEST(JoinTest, AnIdListensOnLoopbackUnlessItNamesAHost) {
  UniqueId id = *UniqueId::Decode(*MakeUniqueId({}));
  EXPECT_EQ(id.address.host(), "127.0.0.1");
  EXPECT_EQ(Join(id.Encode(), 1, 0, {})->listener.address().host(), "127.0.0.1");
  ++id.machine;
  EXPECT_TRUE(Fails(Join(id.Encode(), 1, 0, {}), kUsage, "unique_id(host=...)"));
  EXPECT_EQ(UniqueId::Decode(*MakeUniqueId("127.0.0.2"))->address.host(), "127.0.0.2");
  EXPECT_TRUE(Fails(MakeUniqueId("0.0.0.0"), kUsage, "wildcard"));
}

// Sends one frame as a rank would, and leaves once `stay` has passed or it has an answer.
std::optional<Frame> Apply(const std::string& id, const Application& application, Duration stay) {
  const UniqueId decoded = *UniqueId::Decode(id);
  const auto network = std::move(*Network::Create(
      {.secret = decoded.secret, .addresses = {{kAnonymous, decoded.address}}, .timeout = 20s}));
  network->Send(kAnonymous, application);
  for (const auto start = Clock::now(); Clock::now() - start < stay;) {
    for (const Network::Event& event : network->Poll(10ms)) return event.frame;
  }
  return std::nullopt;
}

TEST(JoinTest, AnotherProtocolVersionIsNamedToBoth) {
  const std::string id = *MakeUniqueId({});
  std::jthread current(
      [&] { EXPECT_TRUE(Fails(Join(id, 2, 0, {}), kUsage, "protocol version 999")); });
  const std::optional<Frame> reply = Apply(id, {999, "whatever that version says"}, 20s);
  EXPECT_TRUE(Fails(std::get<Failure>(reply.value()).status, kUsage, "protocol version 999"));
}

TEST(JoinTest, ARankThatLeavesWhileWaitingIsNamed) {
  const std::string id = *MakeUniqueId({});
  std::jthread other([&] { EXPECT_TRUE(Fails(Join(id, 3, 0, {}), kPeerLost, "rank 2 left")); });
  EXPECT_TRUE(!Apply(id, {.applicant = wire::Encode(Applicant{3, 2, 20000, 20000})}, 500ms));
}

// Silent ones, and ones that speak another protocol.
std::vector<Socket> Strays(const Address& address) {
  std::vector<Socket> strays;
  const std::string noise = "GET / HTTP/1.1\r\n" + std::string(200, 'x');
  for (int i = 0; i < 150; ++i) {
    const Socket& stray = strays.emplace_back(Socket::Connect(address));
    send(stray.get(), noise.data(), i % 3 * 70, MSG_NOSIGNAL);
  }
  return strays;
}

TEST(JoinTest, StraysAndAWrongSecretDoNotStopAGroup) {
  const std::string id = *MakeUniqueId({});
  UniqueId forged = *UniqueId::Decode(id);
  const std::vector<Socket> strays = Strays(forged.address);
  forged.secret[0] ^= 1;
  EXPECT_TRUE(Fails(Join(forged.Encode(), 3, 0, {}), kUsage, "secret"));
  OnThreads(3, [&](int rank) {
    const Communicator::Handle comm = *JoinAs(id, Layout::Of(3, 3), rank);
    const std::vector<Socket> more = Strays(comm->member().roster().contact(rank).address);
    EXPECT_TRUE(IsOk(RunMessages(*comm, {{(rank + 1) % 3, 1}}, {{(rank + 2) % 3, 1}})));
    EXPECT_TRUE(IsOk(RunDense(*comm, {})));
    comm->Close();
  });
}

struct Holdings {
  int64_t threads, descriptors, segments, heap_bytes;
};

Holdings Hold() {
  // A rendezvous ends a moment after its ranks have joined.
  std::this_thread::sleep_for(300ms);
  const auto count = [](const char* folder) {
    return std::distance(std::filesystem::directory_iterator(folder), {});
  };
  int64_t segments = 0;
  std::ifstream maps("/proc/self/maps");
  for (std::string line; std::getline(maps, line);) segments += line.find("memfd:") != line.npos;
  return {count("/proc/self/task"), count("/proc/self/fd"), segments,
          static_cast<int64_t>(mallinfo2().uordblks)};
}

TEST(JoinTest, CommunicatorsLeakNothing) {
  const auto cycle = [](int groups) {
    for (int i = 0; i < groups; ++i) {
      OnThreadRanks(Layout::Of(2, 1 + i % 2),
                    [&](Communicator& comm) { EXPECT_TRUE(IsOk(comm.Barrier(""))); });
    }
  };
  cycle(20);
  const Holdings before = Hold();
  cycle(100);
  const Holdings after = Hold();
  EXPECT_TRUE(after.threads <= before.threads);
  EXPECT_TRUE(after.descriptors <= before.descriptors);
  EXPECT_EQ(after.segments, 0);
  EXPECT_TRUE(after.heap_bytes - before.heap_bytes < 16 << 10)
      << Cat(after.heap_bytes - before.heap_bytes);
}

}  // namespace jaxcoll::testing
