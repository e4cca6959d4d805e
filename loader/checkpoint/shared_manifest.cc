#include "loader/checkpoint/shared_manifest.h"

#include <mutex>
#include <utility>
#include <vector>

#include "absl/base/no_destructor.h"
#include "base/fork_lock.h"
#include "base/status.h"
#include "loader/checkpoint/manifest_wire.h"

namespace weightlift {
namespace {

// The process's registry of every OfferedManifest that is alive.
struct Offers {
  std::mutex mutex;
  std::vector<const OfferedManifest*> all;
};

Offers& TheOffers() {
  static absl::NoDestructor<Offers> offers;
  return *offers;
}

}  // namespace

OfferedManifest::OfferedManifest(std::shared_ptr<const Manifest> manifest)
    : manifest_(std::move(manifest)), encoded_(EncodeManifest(*manifest_)) {
  const ForkLock no_fork;
  const std::scoped_lock lock(TheOffers().mutex);
  TheOffers().all.push_back(this);
}

OfferedManifest::~OfferedManifest() {
  const ForkLock no_fork;
  const std::scoped_lock lock(TheOffers().mutex);
  std::erase(TheOffers().all, this);
}

absl::StatusOr<std::shared_ptr<const Manifest>> SharedManifest(std::string_view encoded) {
  std::string buffer;
  WL_ASSIGN_OR_RETURN(encoded, PlainManifest(encoded, buffer));
  {
    const ForkLock no_fork;
    const std::scoped_lock lock(TheOffers().mutex);
    for (const OfferedManifest* offer : TheOffers().all) {
      if (offer->encoded() == encoded) return offer->manifest();
    }
  }
  WL_ASSIGN_OR_RETURN(Manifest decoded, DecodeManifest(encoded));
  return std::make_shared<const Manifest>(std::move(decoded));
}

}  // namespace weightlift
