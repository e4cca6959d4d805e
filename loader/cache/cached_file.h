// Remote files that are read from the local cache.
#pragma once

#include <memory>
#include <string>

#include "loader/storage/storage.h"

namespace weightlift {

// `local`, passing for a remote file with this identity and stamp. A load's files must be all
// remote or all local, and its others may have to be fetched.
std::unique_ptr<File> NewCachedFile(std::unique_ptr<File> local, std::string identity,
                                    std::string stamp);

// A queue that reads files with a local copy from there, and others through `remote`.
std::unique_ptr<ReadQueue> NewCacheQueue(std::unique_ptr<ReadQueue> remote, int depth,
                                         Fallbacks& fallbacks);

}  // namespace weightlift
