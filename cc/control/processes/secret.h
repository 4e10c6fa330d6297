// What members of a group prove to each other. Any thread.
#pragma once

#include <array>
#include <cstdint>
#include <string_view>

#include "core/status.h"

namespace jaxcoll::processes {

using Digest = std::array<uint8_t, 32>;
using Secret = Digest;

// From the kernel's generator.
Result<Digest> RandomDigest();

Digest Sha256(std::string_view message);

// The first 8 bytes of Sha256.
uint64_t Fingerprint(std::string_view message);

// HMAC-SHA-256.
Digest Sign(const Secret& secret, std::string_view message);

// Takes the same time wherever the signature differs.
bool Verify(const Secret& secret, std::string_view message, const Digest& signature);

}  // namespace jaxcoll::processes
