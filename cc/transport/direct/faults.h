// Turns what kernels report into errors. Any thread.
#pragma once

#include <string>

#include "core/status.h"
#include "transport/direct/arguments.h"

namespace jaxcoll::direct {

// The number by which kernels name an alarm, from 1.
unsigned NumberAlarm(const std::string& alarm);

// The fault that any rank's kernel has reported, if one has.
Status ReadFault(Signals& signals, int size);

}  // namespace jaxcoll::direct
