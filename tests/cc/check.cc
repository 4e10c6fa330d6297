#include "check.h"

#include <unistd.h>

#include <cstdio>
#include <cstring>
#include <utility>
#include <vector>

namespace jaxcoll::testing {
namespace {

constexpr unsigned kSecondsPerTest = 120;

std::vector<std::pair<const char*, void (*)()>>& tests() {
  static std::vector<std::pair<const char*, void (*)()>> all;
  return all;
}

}  // namespace

bool Register(const char* name, void (*test)()) {
  tests().emplace_back(name, test);
  return true;
}

void Fail(const char* file, int line, const std::string& what) {
  std::fprintf(stderr, "%s:%d: %s\n", file, line, what.c_str());
  _exit(1);
}

int RunTests(const char* filter) {
  int ran = 0;
  for (const auto& [name, test] : tests()) {
    if (!std::strstr(name, filter)) continue;
    std::fprintf(stderr, "%s\n", name);
    alarm(kSecondsPerTest);
    test();
    ++ran;
  }
  std::fprintf(stderr, "%d passed\n", ran);
  return ran == 0;
}

}  // namespace jaxcoll::testing
