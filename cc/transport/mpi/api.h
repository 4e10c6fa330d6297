// The MPI library of the job, loaded at run time. It speaks the ABIs of MPICH (and its descendants:
// Intel MPI, MVAPICH, Cray MPICH) and of Open MPI. Any thread.
#pragma once

#include <cstdint>
#include <string>

#include "core/library.h"

namespace jaxcoll::mpi {

// A handle is an int in MPICH and a pointer in Open MPI. On the supported little-endian machines
// either is passed in a whole register, and either can be written into a Handle that holds 0.
using Handle = uintptr_t;

// Larger than MPI_Status in both.
struct StatusBuffer {
  int64_t words[8];
};

constexpr int kThreadMultiple = 3;

struct Api {
  static constexpr char kPrefix[] = "MPI_";
  Library library;

  Handle comm_world;
  Handle byte;
  Handle errors_return;
  std::string path;

  JAXCOLL_FUNCTION(Initialized, int*);
  JAXCOLL_FUNCTION(Finalized, int*);
  JAXCOLL_FUNCTION(Init_thread, int*, char***, int, int*);
  JAXCOLL_FUNCTION(Query_thread, int*);
  JAXCOLL_FUNCTION(Finalize);
  JAXCOLL_FUNCTION(Error_string, int, char*, int*);
  JAXCOLL_FUNCTION(Comm_rank, Handle, int*);
  JAXCOLL_FUNCTION(Comm_size, Handle, int*);
  JAXCOLL_FUNCTION(Comm_dup, Handle, Handle*);
  JAXCOLL_FUNCTION(Comm_group, Handle, Handle*);
  JAXCOLL_FUNCTION(Group_incl, Handle, int, const int*, Handle*);
  JAXCOLL_FUNCTION(Group_free, Handle*);
  JAXCOLL_FUNCTION(Comm_create_group, Handle, Handle, int, Handle*);
  JAXCOLL_FUNCTION(Comm_set_errhandler, Handle, Handle);
  JAXCOLL_FUNCTION(Comm_free, Handle*);
  JAXCOLL_FUNCTION(Allgather, const void*, int, Handle, void*, int, Handle, Handle);
  JAXCOLL_FUNCTION(Isend, const void*, int, Handle, int, int, Handle, Handle*);
  JAXCOLL_FUNCTION(Irecv, void*, int, Handle, int, int, Handle, Handle*);
  JAXCOLL_FUNCTION(Test, Handle*, int*, StatusBuffer*);

  // Words the `result` of a call to `function`.
  Status Check(int result, const char* function) const;

  bool initialized() const;
  bool finalized() const;
};

// From JAXCOLL_MPI_LIBRARY. Empty for none.
void ChooseLibrary(std::string file);

// The library that has been chosen; else the one that the process has loaded, as mpi4py does;
// else the launcher's kind, from SetLibraryPaths under the keys "MPICH" and "Open MPI".
Result<const Api*> LoadApi();

// Whether the environment is one that an MPI launcher makes.
bool Launched();

}  // namespace jaxcoll::mpi
