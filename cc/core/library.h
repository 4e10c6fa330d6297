// Libraries that are loaded at run time and never unloaded. Any thread.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "core/status.h"

namespace jaxcoll {

class Library {
 public:
  // The first of `names` that the process has loaded already; else the first of the paths given
  // to SetLibraryPaths for `key` that loads; else the first of `names` that the system finds.
  static Result<Library> Open(const std::string& key, std::span<const std::string> names,
                              bool global_symbols = false);

  // Null if it is absent.
  void* Find(const char* symbol) const;
  // The file that holds `symbol`.
  std::string PathOf(const char* symbol) const;

  // Sets `function`, or adds `symbol` to `missing`.
  template <typename Function>
  void Bind(const char* symbol, Function*& function, std::string& missing) const {
    function = reinterpret_cast<Function*>(Find(symbol));
    if (!function) missing += (missing.empty() ? "" : ", ") + std::string(symbol);
  }

 private:
  explicit Library(void* handle) : handle_(handle) {}

  void* handle_;
};

// Where Python packages hold the library `key`.
void SetLibraryPaths(const std::string& key, std::vector<std::string> paths);

}  // namespace jaxcoll
