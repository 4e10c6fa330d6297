// Libraries that are loaded at run time and never unloaded. Any thread.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/status.h"

namespace jaxcoll {

class Library {
 public:
  // Converts to a pointer to any function.
  struct Symbol {
    template <typename Function>
    operator Function*() const {
      return reinterpret_cast<Function*>(address);
    }
    void* address;
  };

  Library() = default;  // Has no symbols.
  // The first of `names` that the process has loaded already; else the first of the paths given
  // to SetLibraryPaths for `key` that loads; else the first of `names` that the system finds.
  static Result<Library> Open(const std::string& key, std::span<const std::string> names,
                              bool global_symbols = false);

  // Null if it is absent.
  Symbol Find(const std::string& symbol) const;
  // The same, but the absent ones are listed in `missing`.
  Symbol Need(const std::string& symbol);
  const std::string& missing() const { return missing_; }
  // The file that holds `symbol`.
  std::string PathOf(const char* symbol) const;

 private:
  explicit Library(void* handle) : handle_(handle) {}

  void* handle_ = nullptr;
  std::string missing_;
};

// In a table of functions that begins with a `kPrefix` and a `library`: one that returns an int.
#define JAXCOLL_FUNCTION(name, ...) \
  int (*name)(__VA_ARGS__) = library.Need(kPrefix + std::string(#name))

// Where Python packages hold the library `key`.
void SetLibraryPaths(const std::string& key, std::vector<std::string> paths);

}  // namespace jaxcoll
