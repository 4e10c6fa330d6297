#include "core/shared_segment.h"

#include <sys/wait.h>

#include "check.h"

namespace jaxcoll {

TEST(AnotherProcessSeesTheSameBytes) {
  Result<SharedSegment> segment = SharedSegment::Create("test", 10000);
  CHECK_OK(segment);
  const std::string name = segment->name();
  const pid_t child = fork();
  if (child == 0) {
    Result<SharedSegment> opened = SharedSegment::Open(name);
    CHECK_OK(opened);
    opened->data()[9999] = std::byte{7};
    _exit(0);
  }
  CHECK_EQ(waitpid(child, nullptr, 0), child);
  CHECK(segment->data()[9999] == std::byte{7});
}

TEST(AStaleOrDamagedNameIsRefused) {
  const std::string name = SharedSegment::Create("test", 4096)->name();
  const Result<SharedSegment> successor = SharedSegment::Create("test", 4096);
  CHECK_ERROR(SharedSegment::Open(name), Code::kFailed, "closed");
  CHECK_ERROR(SharedSegment::Open("short"), Code::kFailed, "damaged");
}

}  // namespace jaxcoll
