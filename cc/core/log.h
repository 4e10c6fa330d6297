// Messages for Python's `logging`. Any thread may log; none takes the GIL or blocks.
#pragma once

#include <string_view>

namespace jaxcoll {

enum class Level { kDebug = 10, kWarning = 30, kError = 40 };  // As in `logging`.

void Log(Level level, std::string_view message);

// Records go to this non-blocking pipe, which the caller keeps open: a byte for the level, the
// message, and a NUL. Until it is set they are dropped.
void SetLogPipe(int descriptor);

}  // namespace jaxcoll
