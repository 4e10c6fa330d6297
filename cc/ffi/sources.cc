#include "ffi/sources.h"

#include <map>

#include "core/immortal.h"

namespace jaxcoll::ffi {
namespace {

struct Sources : std::map<std::string, std::string> {};

}  // namespace

void SetSource(std::string alias, std::string source) {
  (*Locked<Sources>())[std::move(alias)] = std::move(source);
}

std::string SourceOf(const std::string& alias) {
  const Locked<Sources> sources;
  const auto found = sources->find(alias);
  return found == sources->end() ? alias.substr(0, alias.rfind('#')) : found->second;
}

}  // namespace jaxcoll::ffi
