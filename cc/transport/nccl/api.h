// NCCL, loaded at run time. Any thread.
#pragma once

#include <climits>
#include <cstddef>
#include <string>

#include "core/library.h"

namespace jaxcoll::nccl {

using Comm = void*;

constexpr int kInProgress = 7;

struct UniqueId {
  char bytes[128];
};

// ncclConfig_t as of 2.18. Newer releases go by `size` and `version`, and default the rest.
struct Config {
  size_t size = sizeof(Config);
  unsigned magic = 0xcafebeef;
  unsigned version = 21800;
  int blocking = 1;
  int cga_cluster_size = INT_MIN;
  int min_ctas = INT_MIN;
  int max_ctas = INT_MIN;
  const char* net_name = nullptr;
  int split_share = INT_MIN;
};

// Each function but the two that give text returns an ncclResult_t.
struct Api {
  static constexpr char kPrefix[] = "nccl";
  Library library;

  JAXCOLL_FUNCTION(GetVersion, int* version);
  const char* (*GetErrorString)(int result) = library.Need("ncclGetErrorString");
  const char* (*GetLastError)(Comm comm) = library.Need("ncclGetLastError");
  JAXCOLL_FUNCTION(GetUniqueId, UniqueId* id);
  JAXCOLL_FUNCTION(CommInitRankConfig, Comm* comm, int size, UniqueId id, int rank, Config* config);
  JAXCOLL_FUNCTION(CommGetAsyncError, Comm comm, int* result);
  JAXCOLL_FUNCTION(CommFinalize, Comm comm);
  JAXCOLL_FUNCTION(CommAbort, Comm comm);
  JAXCOLL_FUNCTION(CommDestroy, Comm comm);
  JAXCOLL_FUNCTION(GroupStart);
  JAXCOLL_FUNCTION(GroupEnd);
  JAXCOLL_FUNCTION(Send, const void* data, size_t count, int type, int peer, Comm comm,
                   void* stream);
  JAXCOLL_FUNCTION(Recv, void* data, size_t count, int type, int peer, Comm comm, void* stream);
  JAXCOLL_FUNCTION(Broadcast, const void* input, void* output, size_t count, int type, int root,
                   Comm comm, void* stream);
  JAXCOLL_FUNCTION(AllGather, const void* input, void* output, size_t count, int type, Comm comm,
                   void* stream);
  JAXCOLL_FUNCTION(AllReduce, const void* input, void* output, size_t count, int type, int op,
                   Comm comm, void* stream);
  JAXCOLL_FUNCTION(Reduce, const void* input, void* output, size_t count, int type, int op,
                   int root, Comm comm, void* stream);
  JAXCOLL_FUNCTION(ReduceScatter, const void* input, void* output, size_t count, int type, int op,
                   Comm comm, void* stream);
  // Null before 2.28.
  int (*AlltoAll)(const void* input, void* output, size_t count, int type, Comm comm,
                  void* stream) = library.Find("ncclAlltoAll");
};

// Loads the copy that JAX uses, if it has loaded one. Returns "2.32.7 (/path/to/libnccl.so.2)".
Result<std::string> Load();

// Only after Load has succeeded. Tests may fill it beforehand, to inject faults.
Api& api();

Status Check(int result, const char* function);

}  // namespace jaxcoll::nccl
