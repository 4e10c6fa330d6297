#include "core/library.h"

#include <dlfcn.h>

#include <map>

#include "core/immortal.h"
#include "core/text.h"

namespace jaxcoll {
namespace {

struct Paths : std::map<std::string, std::vector<std::string>> {};

}  // namespace

void SetLibraryPaths(const std::string& key, std::vector<std::string> paths) {
  (*Locked<Paths>())[key] = std::move(paths);
}

Result<Library> Library::Open(const std::string& key, std::span<const std::string> names,
                              bool global_symbols) {
  const int flags = RTLD_NOW | (global_symbols ? RTLD_GLOBAL : RTLD_LOCAL);
  for (const std::string& name : names) {
    if (void* handle = dlopen(name.c_str(), flags | RTLD_NOLOAD)) return Library(handle);
  }
  std::vector<std::string> candidates = (*Locked<Paths>())[key];
  candidates.insert(candidates.end(), names.begin(), names.end());
  std::string reasons;
  for (const std::string& candidate : candidates) {
    if (void* handle = dlopen(candidate.c_str(), flags)) return Library(handle);
    reasons += Cat(reasons.empty() ? "" : "; ", dlerror());
  }
  return Status(Code::kFailed, Cat(key, " could not be loaded (", reasons, ")."));
}

Library::Symbol Library::Find(const std::string& symbol) const {
  return {handle_ ? dlsym(handle_, symbol.c_str()) : nullptr};
}

Library::Symbol Library::Need(const std::string& symbol) {
  const Symbol found = Find(symbol);
  if (!found.address) missing_ += (missing_.empty() ? "" : ", ") + symbol;
  return found;
}

std::string Library::PathOf(const char* symbol) const {
  Dl_info info;
  return dladdr(Find(symbol).address, &info) && info.dli_fname ? info.dli_fname : "an unknown file";
}

}  // namespace jaxcoll
