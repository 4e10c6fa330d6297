#include "transport/mpi/api.h"

#include <dlfcn.h>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdlib>
#include <mutex>

#include "core/library.h"
#include "core/text.h"

namespace jaxcoll::mpi {
namespace {

static_assert(std::endian::native == std::endian::little);

struct Family {
  std::string key;
  std::vector<std::string> names;

  bool loaded() const {
    return std::ranges::any_of(names, [](const std::string& name) {
      return dlopen(name.c_str(), RTLD_LAZY | RTLD_NOLOAD) != nullptr;
    });
  }
};

Result<Library> OpenLibrary() {
  std::vector<Family> families = {{"MPICH", {"libmpi.so.12", "libmpich.so.12"}},
                                  {"Open MPI", {"libmpi.so.40"}}};
  // Under the other family's launcher, a library would start each rank as a job of its own.
  if (std::ranges::any_of(families, &Family::loaded)) {
    std::erase_if(families, [](const Family& family) { return !family.loaded(); });
  } else if (std::getenv("OMPI_COMM_WORLD_RANK")) {
    families.erase(families.begin());
  } else if (std::getenv("PMI_RANK")) {
    families.pop_back();
  } else if (std::getenv("PMIX_RANK")) {
    std::swap(families[0], families[1]);
  }
  std::string reasons;
  for (const Family& family : families) {
    // Open MPI's plug-ins look their symbols up in the global scope.
    Result<Library> library = Library::Open(family.key, family.names, /*global_symbols=*/true);
    if (library.ok()) return library;
    reasons += library.status().message() + " ";
  }
  return Status(
      Code::kUsage,
      Cat("the mpi transport, which CPU ranks on several hosts need, found no MPI. ", reasons,
          "Put the cluster's libmpi on LD_LIBRARY_PATH, or run `pip install "
          "'jaxcoll[mpi]'`, and start the ranks with mpiexec."));
}

Result<Api> Bind(const Library& library) {
  Api api;
  std::string missing;
#define JAXCOLL_BIND(name) library.Bind("MPI_" #name, api.name, missing)
  JAXCOLL_BIND(Initialized);
  JAXCOLL_BIND(Finalized);
  JAXCOLL_BIND(Init_thread);
  JAXCOLL_BIND(Query_thread);
  JAXCOLL_BIND(Finalize);
  JAXCOLL_BIND(Error_string);
  JAXCOLL_BIND(Comm_rank);
  JAXCOLL_BIND(Comm_size);
  JAXCOLL_BIND(Comm_dup);
  JAXCOLL_BIND(Comm_group);
  JAXCOLL_BIND(Group_incl);
  JAXCOLL_BIND(Group_free);
  JAXCOLL_BIND(Comm_create_group);
  JAXCOLL_BIND(Comm_set_errhandler);
  JAXCOLL_BIND(Comm_free);
  JAXCOLL_BIND(Allgather);
  JAXCOLL_BIND(Isend);
  JAXCOLL_BIND(Irecv);
  JAXCOLL_BIND(Test);
#undef JAXCOLL_BIND
  api.path = library.PathOf("MPI_Init_thread");
  if (!missing.empty()) {
    return Status(Code::kFailed, Cat(api.path, " lacks ", missing, ". Install MPI 3.0 or newer."));
  }
  const auto object = [&](const char* name) {
    return reinterpret_cast<Handle>(library.Find(name));
  };
  const bool open_mpi = object("ompi_mpi_comm_world") != 0;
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
  return std::ranges::any_of(std::array{"PMI_RANK", "PMIX_RANK", "OMPI_COMM_WORLD_RANK"},
                             [](const char* name) { return std::getenv(name) != nullptr; });
}

}  // namespace jaxcoll::mpi
