// Compiles the kernels with NVRTC, which is loaded at run time. Any thread.
#pragma once

#include <string>

#include "core/status.h"

namespace jaxcoll::cuda {

// The cubin of a `.cu` file, named by its path below cc/, for an architecture such as 90.
// Each is compiled once, and lives for ever.
Result<const std::string*> Compile(const std::string& file, int architecture);

// "13.0 (/path/to/libnvrtc.so.13)"
Result<std::string> DescribeCompiler();

}  // namespace jaxcoll::cuda
