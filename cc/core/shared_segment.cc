#include "core/shared_segment.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include <fstream>

#include "core/text.h"
#include "core/wire.h"

namespace jaxcoll {
namespace {

struct Name {
  int64_t process;
  int64_t descriptor;
  uint64_t inode;  // Tells the segment from another file that has since taken its descriptor.
  int64_t bytes;
};

uint64_t InodeOf(const std::string& path) {
  struct stat status;
  return stat(path.c_str(), &status) == 0 ? status.st_ino : 0;
}

}  // namespace

std::string MachineKey() {
  std::string boot;
  if (!(std::ifstream("/proc/sys/kernel/random/boot_id") >> boot)) {
    char host[256] = {};
    gethostname(host, sizeof host - 1);
    boot = host;
  }
  return Cat(boot, "/", geteuid(), "/", InodeOf("/proc/self/ns/pid"), "/",
             InodeOf("/proc/thread-self/ns/net"), "/", InodeOf("/proc/self/ns/user"));
}

void SharedSegment::Unmap::operator()(std::byte* data) const { munmap(data, bytes); }

Result<SharedSegment> SharedSegment::Map(const Descriptor& file, int64_t bytes) {
  void* data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_SHARED, file.get(), 0);
  if (data == MAP_FAILED) {
    return Status(Code::kFailed,
                  Cat("could not map ", bytes, " bytes of shared memory: ", ErrorText(), "."));
  }
  SharedSegment segment;
  segment.mapping_ = {static_cast<std::byte*>(data), Unmap{bytes}};
  return segment;
}

Result<SharedSegment> SharedSegment::Create(const std::string& purpose, int64_t bytes) {
  Descriptor file(memfd_create(("jaxcoll-" + purpose).c_str(), MFD_CLOEXEC | MFD_ALLOW_SEALING));
  // Sealed, so that no mapping of it can ever fault.
  if (!file.valid() || fchmod(file.get(), S_IRUSR | S_IWUSR) != 0 ||
      ftruncate(file.get(), bytes) != 0 ||
      fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW | F_SEAL_SEAL) != 0) {
    return Status(Code::kFailed, Cat("could not make ", bytes, " bytes of shared memory: ",
                                     ErrorText(), ". Check `ulimit -n` and `ulimit -f`."));
  }
  JAXCOLL_ASSIGN(SharedSegment segment, Map(file, bytes));
  segment.file_ = std::move(file);
  return segment;
}

Result<SharedSegment> SharedSegment::Open(std::string_view bytes) {
  const std::optional<Name> name = wire::Decode<Name>(bytes);
  if (!name) return Status(Code::kFailed, "a peer sent a damaged name for its shared memory.");
  const std::string path = Cat("/proc/", name->process, "/fd/", name->descriptor);
  const auto failure = [&](const std::string& reason) {
    return Status(Code::kFailed,
                  Cat("could not open a peer's shared memory, ", path, ": ", reason,
                      ". The peer must be alive, and its /proc entry readable by this process."));
  };
  // Opening can have effects on a file of another kind, so look first.
  struct stat status;
  if (stat(path.c_str(), &status) != 0) return failure(ErrorText());
  if (!S_ISREG(status.st_mode)) return failure("it has been closed");
  const Descriptor file(open(path.c_str(), O_RDWR | O_CLOEXEC));
  if (!file.valid() || fstat(file.get(), &status) != 0) return failure(ErrorText());
  if (status.st_ino != name->inode || status.st_size != name->bytes) {
    return failure("it has been closed");
  }
  return Map(file, name->bytes);
}

std::string SharedSegment::name() const {
  const Name name = {getpid(), file_.get(), InodeOf(Cat("/proc/self/fd/", file_.get())), bytes()};
  return wire::Encode(name);
}

}  // namespace jaxcoll
