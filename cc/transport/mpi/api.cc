#include "transport/mpi/api.h"

#include <dlfcn.h>
#include <link.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <memory>
#include <mutex>
#include <optional>

#include "core/immortal.h"
#include "core/text.h"

namespace jaxcoll::mpi {
namespace {

static_assert(std::endian::native == std::endian::little);

// Profilers define MPI_Init_thread too, but only the library itself has this name for it.
constexpr char kMark[] = "PMPI_Init_thread";
// Open MPI's plug-ins look their symbols up in the global scope.
constexpr bool kGlobalSymbols = true;

struct Chosen {
  std::string file;
};

bool IsSet(const char* variable) { return std::getenv(variable) != nullptr; }

// The file of the MPI that the process has loaded, whatever it is called.
std::optional<std::string> LoadedFile() {
  std::vector<std::string> files;
  dl_iterate_phdr(
      [](dl_phdr_info* object, size_t, void* list) {
        static_cast<std::vector<std::string>*>(list)->push_back(object->dlpi_name);
        return 0;
      },
      &files);
  for (const std::string& file : files) {
    const std::unique_ptr<void, int (*)(void*)> object(
        dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD), dlclose);
    Dl_info owner;
    void* const mark = object ? dlsym(object.get(), kMark) : nullptr;
    if (mark && dladdr(mark, &owner)) return owner.dli_fname;
  }
  return std::nullopt;
}

Result<Library> OpenFile(const std::string& file) {
  return Library::Open(file, std::array{file}, kGlobalSymbols);
}

Result<Library> OpenChosen(const std::string& file, const std::optional<std::string>& loaded) {
  const std::string setting = Cat("JAXCOLL_MPI_LIBRARY='", file, "'");
  // Two MPIs in one process would both talk to the launcher.
  if (loaded && dlopen(file.c_str(), RTLD_LAZY | RTLD_NOLOAD) == nullptr) {
    return Status(Code::kUsage, Cat(setting, ", but this process has loaded ", *loaded,
                                    " already. Name that one, or unset the variable."));
  }
  Result<Library> library = OpenFile(file);
  if (library.ok()) return library;
  return Status(Code::kUsage, Cat(setting, ": ", library.status().message(),
                                  " Set it to the path of the MPI library, or unset it."));
}

Result<Library> OpenForLauncher() {
  struct Family {
    std::string key;
    std::vector<std::string> names;
  };
  const Family mpich = {"MPICH", {"libmpi.so.12", "libmpich.so.12"}};
  const Family open_mpi = {"Open MPI", {"libmpi.so.40"}};
  // Under the other family's mpiexec, a library would start each rank as a job of its own. srun
  // serves both, so what it sets says only which is the likelier.
  const auto families = IsSet("OMPI_COMM_WORLD_RANK") ? std::vector{open_mpi}
                        : IsSet("MPI_LOCALNRANKS")    ? std::vector{mpich}
                        : IsSet("PMIX_RANK")          ? std::vector{open_mpi, mpich}
                                                      : std::vector{mpich, open_mpi};
  std::string reasons;
  for (const Family& family : families) {
    Result<Library> library = Library::Open(family.key, family.names, kGlobalSymbols);
    if (library.ok()) return library;
    reasons += library.status().message() + " ";
  }
  return Status(Code::kUsage,
                Cat("found no MPI, which ranks on several hosts need if they are on CPUs or under "
                    "mpiexec. ",
                    reasons,
                    "Set JAXCOLL_MPI_LIBRARY to the path of the cluster's libmpi, or run `pip "
                    "install 'jaxcoll[mpi]'`, and start the ranks with mpiexec."));
}

Result<Library> OpenLibrary() {
  const std::optional<std::string> loaded = LoadedFile();
  if (const std::string chosen = Locked<Chosen>()->file; !chosen.empty())
    return OpenChosen(chosen, loaded);
  return loaded ? OpenFile(*loaded) : OpenForLauncher();
}

Result<Api> Bind(const Library& library) {
  Api api = {library};
  api.path = library.PathOf("MPI_Init_thread");
  if (const std::string& missing = api.library.missing(); !missing.empty()) {
    return Status(Code::kUsage, Cat("the MPI library, ", api.path, ", lacks ", missing,
                                    ". Name one of MPI 3.0 or newer in JAXCOLL_MPI_LIBRARY."));
  }
  const auto object = [&](const char* name) {
    return reinterpret_cast<Handle>(library.Find(name).address);
  };
  const bool open_mpi = object("ompi_mpi_comm_world") != 0;
  // MPICH's header makes programs refer to this name, so all that share its ABI export it.
  if (!open_mpi && !object("MPIR_Dup_fn")) {
    return Status(Code::kUsage,
                  Cat(api.path,
                      " has the ABI of neither MPICH nor Open MPI. Load one of those, or "
                      "name it in JAXCOLL_MPI_LIBRARY."));
  }
  api.comm_world = open_mpi ? object("ompi_mpi_comm_world") : 0x44000000;
  api.byte = open_mpi ? object("ompi_mpi_byte") : 0x4c00010d;
  api.errors_return = open_mpi ? object("ompi_mpi_errors_return") : 0x54000001;
  return api;
}

}  // namespace

Status Api::Check(int result, const char* function) const {
  if (result == 0) return {};
  char text[1024] = {};  // MPI_MAX_ERROR_STRING is at most 512.
  int length = 0;
  Error_string(result, text, &length);
  return Status(Code::kFailed, Cat(function, " failed: ", text));
}

bool Api::initialized() const {
  int flag = 0;
  Initialized(&flag);
  return flag;
}

bool Api::finalized() const {
  int flag = 0;
  Finalized(&flag);
  return flag;
}

void ChooseLibrary(std::string file) { Locked<Chosen>()->file = std::move(file); }

Result<const Api*> LoadApi() {
  static std::mutex mutex;
  static const Api* api = nullptr;  // Never freed: it is needed while the process exits.
  std::lock_guard lock(mutex);
  if (!api) {
    JAXCOLL_ASSIGN(const Library library, OpenLibrary());
    JAXCOLL_ASSIGN(Api bound, Bind(library));
    api = std::make_unique<Api>(std::move(bound)).release();
  }
  return api;
}

bool Launched() {
  return std::ranges::any_of(std::array{"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"}, IsSet);
}

}  // namespace jaxcoll::mpi
