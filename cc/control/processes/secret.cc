#include "control/processes/secret.h"

#include <unistd.h>

#include <bit>
#include <cmath>
#include <cstring>
#include <string>

#include "core/descriptor.h"

namespace jaxcoll::processes {
namespace {

constexpr size_t kBlockBytes = 64;

// FIPS 180-4 defines these as the leading fraction bits of the roots of the first primes.
struct Constants {
  std::array<uint32_t, 8> initial;
  std::array<uint32_t, 64> rounds;
};

Constants MakeConstants() {
  const auto fraction = [](double root) {
    return static_cast<uint32_t>(std::ldexp(root - std::floor(root), 32));
  };
  Constants constants;
  for (size_t number = 2, found = 0; found < constants.rounds.size(); ++number) {
    size_t divisor = 2;
    while (number % divisor) ++divisor;
    if (divisor < number) continue;
    if (found < constants.initial.size()) constants.initial[found] = fraction(std::sqrt(number));
    constants.rounds[found++] = fraction(std::cbrt(number));
  }
  return constants;
}

const Constants kConstants = MakeConstants();

void Compress(std::array<uint32_t, 8>& state, const char* block) {
  using std::rotr;
  uint32_t w[64];
  std::memcpy(w, block, kBlockBytes);
  for (int t = 0; t < 16; ++t) w[t] = __builtin_bswap32(w[t]);
  for (int t = 16; t < 64; ++t) {
    const uint32_t x = w[t - 15], y = w[t - 2];
    w[t] = w[t - 16] + (rotr(x, 7) ^ rotr(x, 18) ^ (x >> 3)) + w[t - 7] +
           (rotr(y, 17) ^ rotr(y, 19) ^ (y >> 10));
  }
  std::array<uint32_t, 8> v = state;
  for (int t = 0; t < 64; ++t) {
    const auto [a, b, c, d, e, f, g, h] = v;
    const uint32_t first = h + (rotr(e, 6) ^ rotr(e, 11) ^ rotr(e, 25)) + ((e & f) ^ (~e & g)) +
                           kConstants.rounds[t] + w[t];
    const uint32_t second =
        (rotr(a, 2) ^ rotr(a, 13) ^ rotr(a, 22)) + ((a & b) ^ (a & c) ^ (b & c));
    v = {first + second, a, b, c, d + first, e, f, g};
  }
  for (int i = 0; i < 8; ++i) state[i] += v[i];
}

std::string PaddedKey(const Secret& secret, char pad) {
  std::string block(kBlockBytes, pad);
  for (size_t i = 0; i < secret.size(); ++i) block[i] ^= secret[i];
  return block;
}

}  // namespace

Result<Digest> RandomDigest() {
  Digest digest;
  if (getentropy(digest.data(), digest.size()) == 0) return digest;
  return Status(Code::kFailed, "the kernel gave no random numbers: " + ErrorText() + ".");
}

Digest Sha256(std::string_view message) {
  std::string padded = std::string(message) + '\x80';
  padded.resize((padded.size() + 8 + kBlockBytes - 1) / kBlockBytes * kBlockBytes);
  const uint64_t bits = __builtin_bswap64(8 * message.size());
  std::memcpy(padded.data() + padded.size() - 8, &bits, 8);

  std::array<uint32_t, 8> state = kConstants.initial;
  for (size_t at = 0; at < padded.size(); at += kBlockBytes) Compress(state, &padded[at]);
  for (uint32_t& word : state) word = __builtin_bswap32(word);
  return std::bit_cast<Digest>(state);
}

uint64_t Fingerprint(std::string_view message) {
  return std::bit_cast<std::array<uint64_t, 4>>(Sha256(message))[0];
}

Digest Sign(const Secret& secret, std::string_view message) {
  const Digest inner = Sha256(PaddedKey(secret, 0x36).append(message));
  return Sha256(PaddedKey(secret, 0x5c).append(inner.begin(), inner.end()));
}

bool Verify(const Secret& secret, std::string_view message, const Digest& signature) {
  const Digest expected = Sign(secret, message);
  uint8_t difference = 0;
  for (size_t i = 0; i < expected.size(); ++i) difference |= expected[i] ^ signature[i];
  return difference == 0;
}

}  // namespace jaxcoll::processes
