#include "core/wire.h"

#include <poll.h>
#include <sys/socket.h>

#include <functional>
#include <iomanip>
#include <random>

#include "control/processes/link.h"
#include "control/processes/proposals.h"
#include "control/processes/unique_id.h"
#include "expect.h"

namespace jaxcoll::processes {

std::string Hex(const Digest& digest) {
  std::ostringstream text;
  for (int byte : digest) text << std::hex << std::setw(2) << std::setfill('0') << byte;
  return text.str();
}

// The expected values are those of Python's hashlib and hmac.
TEST(WireTest, HashesAreTheStandardOnes) {
  EXPECT_EQ(Hex(Sha256("")), "e3b0c44298fc1c149afbf4c8996fb92427ae41e4649b934ca495991b7852b855");
  EXPECT_EQ(Hex(Sha256(std::string(55, 'a'))),
            "9f4390f8d30c2dd92ec9f095b65e2b9ae9b0a925a5258e241c9f1e910f734318");
  EXPECT_EQ(Hex(Sha256(std::string(56, 'a'))),
            "b35439a4ac6f0948b6d6f9e3c6af0f5f590ce20f1bde7090ef7970686ec6738a");
  EXPECT_EQ(Hex(Sha256(std::string(1000, 'a'))),
            "41edece42d63e8d9bf515a9ba6932e1c20cbc9f5a5d134645adb5db1b9737ea3");
  Secret secret;
  for (size_t i = 0; i < secret.size(); ++i) secret[i] = i;
  EXPECT_EQ(Hex(Sign(secret, "jaxcoll")),
            "b6310246d14bcaf8356aacc8636b115f7e30bffb8a366a91af94d44a88ecd215");
}

std::string Mutate(std::string bytes, std::mt19937& random) {
  for (int edits = 1 + random() % 3; edits > 0 && !bytes.empty(); --edits) {
    const size_t at = random() % bytes.size();
    switch (random() % 5) {
      case 0:
        bytes[at] ^= 1 << random() % 8;
        break;
      case 1:
        bytes.resize(at);
        break;
      case 2:
        bytes.insert(at, 1 + random() % 8, random());
        break;
      case 3:
        bytes.replace(at, 4, "\xff\xff\xff\x7f");
        break;
      default:
        bytes[at] = random();
    }
  }
  return bytes;
}

std::vector<Frame> OneOfEachFrame() {
  const Status status(Code::kMismatch, "text", {1, 2});
  const Contact contact = {Address::Loopback(), 7};
  std::string proposal;
  EncodeProposal({{1, 2}, std::make_shared<const Label>(Label{"op", "a.py:1"}), {3, 4}, status},
                 proposal);
  return {Failure{status},
          Application{1, wire::Encode(Applicant{2, 1, 5, 5, contact, status})},
          Warning{"text"},
          Admission{{contact, contact}},
          Invitation{"room"},
          Farewell{1, Departure::kExited, 9},
          Bundle{{{{0, 1, 2, 4}, proposal}, {{1, 2}, proposal}}},
          Note{Note::Kind::kOffer, true, {1, "a"}, {3, "b"}, "call", status},
          Probe{1, 2, 3, {0, 1}, {"a", "b"}},
          Question{},
          Answer{{{1, true, Departure::kNone, Phase::kMatching, 3, 4, 5, "op", "a.py:1", {0}}}},
          Vote{contact, true},
          Decision{{}, {0}, {contact}},
          Chase{1, 2, 3, 4, "thread", true, false, {"a", "b"}}};
}

TEST(WireTest, MutatedFramesAreRefusedOrMeanWhatTheySay) {
  const std::vector<Frame> frames = OneOfEachFrame();
  EXPECT_EQ(frames.size(), std::variant_size_v<Frame>);
  std::mt19937 random(1);
  int refused = 0, accepted = 0;
  for (const Frame& frame : frames) {
    const std::string bytes = EncodeFrame(frame);
    EXPECT_TRUE(EncodeFrame(DecodeFrame(bytes).value()) == bytes);
    for (size_t length = 0; length < bytes.size(); ++length)
      EXPECT_TRUE(!DecodeFrame(bytes.substr(0, length)));
    for (int i = 0; i < 3000; ++i) {
      const std::string mutated = Mutate(bytes, random);
      const std::optional<Frame> decoded = DecodeFrame(mutated);
      ++(decoded ? accepted : refused);
      if (!decoded) continue;
      // A Status sorts its ranks.
      const std::string again = EncodeFrame(*decoded);
      EXPECT_TRUE(again == mutated || std::holds_alternative<Failure>(*decoded) ||
                  std::holds_alternative<Note>(*decoded));
      if (const auto* application = std::get_if<Application>(&*decoded)) {
        wire::Decode<Applicant>(application->applicant);
      }
      std::vector<Proposal> proposals(4);
      if (const auto* bundle = std::get_if<Bundle>(&*decoded);
          bundle && Unbundle(*bundle, true, proposals)) {
        for (const Proposal& proposal : proposals) EXPECT_TRUE(proposal.label != nullptr);
      }
    }
  }
  EXPECT_TRUE(refused > 5000 && accepted > 5000);
}

TEST(WireTest, NoMutatedIdIsAccepted) {
  const std::string id = UniqueId{*RandomDigest(), Address::Loopback(), 5}.Encode();
  EXPECT_TRUE(IsOk(UniqueId::Decode(id)));
  EXPECT_TRUE(Fails(UniqueId::Decode(""), Code::kUsage, "empty"));
  std::mt19937 random(2);
  for (int i = 0; i < 2000; ++i) {
    const std::string mutated = Mutate(id, random);
    EXPECT_TRUE(mutated == id || UniqueId::Decode(mutated).status().code() == Code::kUsage);
  }
}

TEST(WireTest, ABundleOfRanksThatAgreeDoesNotGrow) {
  const std::vector<Variant> few = {{{0, 1}, "same"}};
  std::vector<Variant> many;
  for (int rank = 999; rank >= 0; --rank) many.push_back({{rank, rank + 1}, "same"});
  EXPECT_EQ(EncodeFrame(Merge(many)).size(), EncodeFrame(Merge(few)).size());
}

Socket AcceptOne(const Socket& listener) {
  pollfd waiting = {listener.get(), POLLIN};
  EXPECT_EQ(poll(&waiting, 1, 10000), 1);
  return listener.Accept();
}

// Two links with a wire between them that records, and may change, what the dialer sends.
struct TappedPair {
  TappedPair(const Secret& dialers, const Secret& acceptors)
      : dialer(dialers, 0, 1, listener.address(), 10s),
        near(AcceptOne(listener)),
        far(Socket::Connect(listener.address())),
        acceptor(acceptors, 1, AcceptOne(listener), 10s) {}

  void Run(const std::function<std::string(std::string)>& tamper = std::identity()) {
    for (int turn = 0; turn < 6; ++turn) {
      dialer.Pump();
      Write(far, tamper(Read(near)));
      std::ranges::copy(acceptor.Pump(), std::back_inserter(frames));
      Write(near, Read(far));
    }
  }
  std::string Read(const Socket& socket) {
    std::string bytes(4096, ' ');
    bytes.resize(std::max<ssize_t>(0, recv(socket.get(), bytes.data(), bytes.size(), 0)));
    recorded += bytes;
    return bytes;
  }
  static void Write(const Socket& socket, const std::string& bytes) {
    send(socket.get(), bytes.data(), bytes.size(), MSG_NOSIGNAL);
  }

  Socket listener = std::move(*Socket::Listen(Address::Loopback()));
  Link dialer;
  Socket near, far;
  Link acceptor;
  std::string recorded;
  std::vector<std::string> frames;
};

TEST(WireTest, TheSecretIsProvedButNeverSent) {
  const Secret secret = *RandomDigest();
  std::string sent;
  TappedPair pair(secret, secret);
  pair.dialer.Send("hello");
  pair.Run([&](std::string bytes) { return sent += bytes, bytes; });
  EXPECT_EQ(pair.frames, std::vector<std::string>{"hello"});
  EXPECT_TRUE(pair.recorded.find(wire::Encode(secret).substr(0, 8)) == std::string::npos);

  TappedPair replay(secret, secret);
  replay.Run([&](std::string) { return std::exchange(sent, ""); });
  EXPECT_TRUE(replay.frames.empty() && replay.acceptor.closed());

  TappedPair strangers(*RandomDigest(), secret);
  strangers.dialer.Send("hello");
  strangers.Run();
  EXPECT_TRUE(strangers.frames.empty() && strangers.acceptor.closed() &&
              !strangers.dialer.proven());
}

TEST(WireTest, AMutatedHandshakeLetsNothingIn) {
  const Secret secret = *RandomDigest();
  std::mt19937 random(3);
  for (int i = 0; i < 200; ++i) {
    TappedPair pair(secret, secret);
    pair.dialer.Send("hello");
    size_t at = random() % (72 + 32);  // The hello and the proof.
    pair.Run([&](std::string bytes) {
      if (at < bytes.size()) bytes[at] ^= 1 + random() % 255;
      at -= bytes.size();
      return bytes;
    });
    EXPECT_TRUE(pair.frames.empty() && pair.acceptor.closed());
  }
}

TEST(WireTest, AFrameOverTheLimitEndsTheLink) {
  const Secret secret = *RandomDigest();
  TappedPair pair(secret, secret);
  pair.Run();
  pair.Run([](std::string) { return wire::Encode<uint32_t>(kMaxFrameBytes + 1); });
  EXPECT_TRUE(pair.acceptor.why_closed().ends_with("over the limit"));
}

}  // namespace jaxcoll::processes
