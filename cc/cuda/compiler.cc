#include "cuda/compiler.h"

#include <map>
#include <memory>
#include <vector>

#include "core/immortal.h"
#include "core/library.h"
#include "core/text.h"

namespace jaxcoll::cuda {
namespace {

constexpr char kInstall[] = " Install it with: pip install 'jaxcoll[cuda13]' (or cuda12).";

struct Source {
  const char* name;
  const char* text;
};
constexpr Source kSources[] = {
#include "kernel_sources.inc"
};

struct Nvrtc {
  static constexpr char kPrefix[] = "nvrtc";
  Library library;

  JAXCOLL_FUNCTION(Version, int* major, int* minor);
  JAXCOLL_FUNCTION(CreateProgram, void** program, const char* source, const char* name, int headers,
                   const char* const* texts, const char* const* names);
  JAXCOLL_FUNCTION(DestroyProgram, void** program);
  JAXCOLL_FUNCTION(CompileProgram, void* program, int count, const char* const* options);
  JAXCOLL_FUNCTION(GetProgramLogSize, void* program, size_t* bytes);
  JAXCOLL_FUNCTION(GetProgramLog, void* program, char* log);
  JAXCOLL_FUNCTION(GetCUBINSize, void* program, size_t* bytes);
  JAXCOLL_FUNCTION(GetCUBIN, void* program, char* cubin);
  std::string description;
};

Result<Nvrtc> LoadNvrtc() {
  const std::string names[] = {"libnvrtc.so.13", "libnvrtc.so.12"};
  const Result<Library> library = Library::Open("NVRTC", names);
  if (!library.ok()) return Status(Code::kFailed, library.status().message() + kInstall);
  Nvrtc nvrtc = {*library};
  int major = 0, minor = 0;
  if (nvrtc.Version) nvrtc.Version(&major, &minor);
  nvrtc.description = Cat(major, ".", minor, " (", library->PathOf("nvrtcVersion"), ")");
  // Kernel arguments of more than 4 KiB came with 12.1.
  if (!nvrtc.library.missing().empty() || std::pair(major, minor) < std::pair(12, 1)) {
    return Status(Code::kFailed,
                  Cat("NVRTC ", nvrtc.description, " is too old: 12.1 is needed.", kInstall));
  }
  return nvrtc;
}

const Result<Nvrtc>& Loaded() {
  struct Once {
    Result<Nvrtc> nvrtc = LoadNvrtc();
  };
  return Immortal<Once>().nvrtc;
}

Result<std::string> Build(const Nvrtc& nvrtc, const std::string& file, int architecture) {
  std::vector<const char*> names, texts;
  for (const Source& source : kSources) {
    names.push_back(source.name);
    texts.push_back(source.text);
  }
  const std::string source = Cat("#include \"", file, "\"\n");
  void* program = nullptr;
  if (nvrtc.CreateProgram(&program, source.c_str(), "jaxcoll.cu", std::ssize(names), texts.data(),
                          names.data()) != 0) {
    return Status(Code::kFailed, Cat("NVRTC ", nvrtc.description, " could not make a program."));
  }
  const std::unique_ptr<void*, int (*)(void**)> owner(&program, nvrtc.DestroyProgram);

  const std::string target = Cat("--gpu-architecture=sm_", architecture);
  // The last makes the headers that the host shares into device code.
  const char* const options[] = {target.c_str(), "--std=c++17", "-default-device"};
  size_t bytes = 0;
  if (nvrtc.CompileProgram(program, std::ssize(options), options) == 0 &&
      nvrtc.GetCUBINSize(program, &bytes) == 0) {
    std::string cubin(bytes, '\0');
    if (nvrtc.GetCUBIN(program, cubin.data()) == 0) return cubin;
  }
  nvrtc.GetProgramLogSize(program, &bytes);
  std::string log(bytes + 1, '\0');
  nvrtc.GetProgramLog(program, log.data());
  return Status(Code::kFailed,
                Cat("NVRTC ", nvrtc.description, " could not compile ", file, " for sm_",
                    architecture, ". A newer GPU may need a newer NVRTC.\n", log.c_str()));
}

struct Cubins : std::map<std::pair<std::string, int>, std::string> {};

}  // namespace

Result<const std::string*> Compile(const std::string& file, int architecture) {
  JAXCOLL_TRY(Loaded().status());
  const Locked<Cubins> cubins;
  std::string& cubin = (*cubins)[{file, architecture}];
  if (cubin.empty()) {
    JAXCOLL_ASSIGN(cubin, Build(*Loaded(), file, architecture));
  }
  return &cubin;
}

Result<std::string> DescribeCompiler() {
  JAXCOLL_TRY(Loaded().status());
  return Loaded()->description;
}

}  // namespace jaxcoll::cuda
