// The custom-call targets, for the Python module to register with JAX.
#pragma once

#include <map>
#include <string>
#include <vector>

namespace jaxcoll::ffi {

struct Target {
  std::string name;
  std::string platform;                   // As JAX's registry spells it: "cpu" or "CUDA".
  std::map<std::string, void*> handlers;  // By stage: "instantiate", "execute", ...
  // The type of its per-site state, which must be registered first.
  void* state_type_id;
  const void* state_type_info;
};

std::vector<Target> MeshTargets();
std::vector<Target> CommunicatorTargets();

}  // namespace jaxcoll::ffi
