// Memory that processes of one machine share. It has no name in any file system, so it is freed
// when its last user ends, however that happens, and /dev/shm does not limit it. Any thread.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <string_view>

#include "core/descriptor.h"
#include "core/status.h"

namespace jaxcoll {

// Equal in processes that can open each other's segments and reach each other over loopback: those
// with one kernel, one user, and the same process and network namespaces.
std::string MachineKey();

class SharedSegment {
 public:
  SharedSegment() = default;

  // Zeroed and mapped. A page takes memory only once it is touched. `purpose` shows in
  // /proc/PID/maps, as "jaxcoll-<purpose>".
  static Result<SharedSegment> Create(const std::string& purpose, int64_t bytes);

  // Maps the segment whose `name()` this is. Its creator must still hold it, so follow with a
  // Share before the creator may let go.
  static Result<SharedSegment> Open(std::string_view name);

  // Bytes to hand to peers. Only for a segment made by Create.
  std::string name() const;

  // Page-aligned, and unchanged by a move.
  std::byte* data() const { return mapping_.get(); }
  int64_t bytes() const { return mapping_.get_deleter().bytes; }

 private:
  struct Unmap {
    int64_t bytes;
    void operator()(std::byte* data) const;
  };

  static Result<SharedSegment> Map(const Descriptor& file, int64_t bytes);

  Descriptor file_;
  std::unique_ptr<std::byte, Unmap> mapping_;
};

}  // namespace jaxcoll
