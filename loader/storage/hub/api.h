// Requests to the Hub, and what its refusals mean.
#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <string_view>
#include <utility>

#include "absl/status/statusor.h"
#include "loader/storage/http/http.h"
#include "loader/storage/http/object_store.h"
#include "loader/storage/hub/documents.h"
#include "loader/storage/hub/hub_address.h"
#include "loader/storage/hub/settings.h"

namespace weightlift {

// A stateless client of the Hugging Face Hub's API. Thread-safe. Errors give only the cause.
class HubApi {
 public:
  explicit HubApi(HubSettings settings) : settings_(std::move(settings)) {}

  // The commit that the revision stands for now.
  absl::StatusOr<std::string> Resolve(const HubAddress& address) const;

  // These two take addresses whose revision is resolved to a commit.
  absl::StatusOr<HubFiles> ListCommit(const HubAddress& address) const;
  std::shared_ptr<const RemoteObject> NewObject(const HubAddress& address, uint64_t size) const;

 private:
  class Object;

  absl::StatusOr<HttpRequest> NewGet(std::string url) const;
  absl::StatusOr<HttpResponse> Get(std::string url, const HubAddress& address) const;
  absl::Status Explain(const HttpResponse& response, const HubAddress& address) const;
  absl::Status Malformed(std::string_view what) const;
  std::string Shown() const;

  HubSettings settings_;
};

// The page after the one at `url`, from its Link header, or "" if that was the last. It is always
// at the origin of `url`: of a link that leads elsewhere, as a mirror's do, only the query counts.
std::string NextHubPage(std::string_view url, std::string_view link_header);

}  // namespace weightlift
