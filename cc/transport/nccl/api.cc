#include "transport/nccl/api.h"

#include "core/immortal.h"
#include "core/text.h"
#include "cuda/driver.h"

namespace jaxcoll::nccl {
namespace {

constexpr char kInstall[] = " Install it with: pip install 'jaxcoll[cuda13]' (or cuda12).";

// Before it, a communicator cannot be aborted under a call that is blocked.
constexpr int kOldestVersion = 22200;

Result<std::string> Open() {
  Api& table = api();
  std::string path = "already in the table";
  bool whole = true;
  if (!table.GetVersion) {
    const std::string names[] = {"libnccl.so.2"};
    const Result<Library> library = Library::Open("NCCL", names);
    if (!library.ok()) return Status(Code::kFailed, library.status().message() + kInstall);
    table = {*library};
    whole = table.library.missing().empty();
    path = library->PathOf("ncclGetVersion");
  }
  int version = 0;
  if (table.GetVersion) table.GetVersion(&version);
  const std::string description =
      Cat(version / 10000, ".", version / 100 % 100, ".", version % 100, " (", path, ")");
  if (!whole || version < kOldestVersion) {
    return Status(Code::kFailed,
                  Cat("NCCL ", description, " is too old: 2.22 is needed.", kInstall));
  }
  return description;
}

}  // namespace

Api& api() { return Immortal<Api>(); }

Result<std::string> Load() {
  struct Once {
    Result<std::string> description = Open();
  };
  return Immortal<Once>().description;
}

Status Check(int result, const char* function) {
  // A blocking communicator is in progress while another thread is inside it.
  if (result == 0 || result == kInProgress) return {};
  const std::string last = api().GetLastError(nullptr);
  const auto says = [&](const char* part) { return last.find(part) != std::string::npos; };
  // NCCL has no code for this.
  const bool out_of_memory =
      says("out of memory") || says("Failed to CUDA malloc") || says("Failed to CUDA calloc");
  return Status(Code::kFailed, Cat("nccl", function, " failed: ", api().GetErrorString(result),
                                   ". ", last, " Set NCCL_DEBUG=WARN to see NCCL's account.",
                                   out_of_memory ? cuda::kHowToLeaveMemory : ""));
}

}  // namespace jaxcoll::nccl
