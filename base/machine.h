#pragma once

#include <string>

namespace weightlift {

// An id that is equal for all processes on one running kernel, whatever their containers, and for
// no others.
const std::string& MachineId();

std::string HostName();

// weightlift's folder among the user's caches, which may not exist yet. Empty if there is no home.
std::string OwnCacheFolder();

// Empty if the variable is not set.
std::string EnvironmentVariable(const char* name);

}  // namespace weightlift
