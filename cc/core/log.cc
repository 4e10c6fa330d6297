#include "core/log.h"

#include <limits.h>
#include <unistd.h>

#include <atomic>
#include <string>

namespace jaxcoll {
namespace {

std::atomic<int> log_pipe = -1;  // Publishes only its own value.

}  // namespace

void Log(Level level, std::string_view message) {
  const int descriptor = log_pipe.load(std::memory_order_relaxed);
  if (descriptor < 0) return;
  // A write of at most PIPE_BUF bytes is never interleaved with another.
  std::string record(1, static_cast<char>(level));
  record += message.substr(0, PIPE_BUF - 2);
  record += '\0';
  // A full pipe loses the record, which is better than stalling a collective.
  [[maybe_unused]] const ssize_t written = write(descriptor, record.data(), record.size());
}

void SetLogPipe(int descriptor) { log_pipe.store(descriptor, std::memory_order_relaxed); }

}  // namespace jaxcoll
