// The cache of downloads from stores that have none of their own, keyed by version.
#pragma once

#include <memory>
#include <string>

#include "loader/storage/storage.h"

namespace weightlift {

// `remote`, but a file whose present version is in the cache is read from there. The store is still
// asked for that version, so it decides who may read. `given` is the checkpoint as the user named
// it: a query or a user in it may choose among files that have one address.
std::unique_ptr<Storage> WithVersionCache(std::unique_ptr<Storage> remote,
                                          const std::string& given);

}  // namespace weightlift
