// The Storage of each scheme. Making one contacts nothing and starts no thread.
#pragma once

#include <memory>
#include <string>

#include "loader/storage/storage.h"

namespace weightlift {

// "http://" and "https://". The addresses that it is asked for have no secrets. Those of `given`,
// its query and its user and password, go with the requests for what lies beside or under it.
std::unique_ptr<Storage> NewHttpStorage(const std::string& given = "");

// "s3://bucket/key".
std::unique_ptr<Storage> NewS3Storage();

// "gs://bucket/name".
std::unique_ptr<Storage> NewGcsStorage();

// "hf://org/model[@revision][/path]". Its ResolveVersion puts the commit in place of the revision.
// The files of a complete local cache are not remote(), and need the queue of a local Storage.
std::unique_ptr<Storage> NewHubStorage();

}  // namespace weightlift
