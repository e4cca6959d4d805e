#pragma once

#include <memory>
#include <string>
#include <utility>

#include "absl/status/statusor.h"
#include "base/descriptor.h"

namespace weightlift {

// A non-blocking, listening Unix socket, and its file.
class Listener {
 public:
  // Arguments and errors are as for ShareServer::Start.
  static absl::StatusOr<std::unique_ptr<Listener>> Open(const std::string& path,
                                                        const std::string& group);
  // Removes the file, unless another has taken its place.
  ~Listener();

  int fd() const { return socket_.get(); }

 private:
  Listener(std::string path, Descriptor socket, Descriptor file)
      : path_(std::move(path)), socket_(std::move(socket)), file_(std::move(file)) {}

  const std::string path_;
  const Descriptor socket_;
  const Descriptor file_;
};

}  // namespace weightlift
