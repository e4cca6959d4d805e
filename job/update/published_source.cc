#include "job/update/published_source.h"

#include <algorithm>
#include <cstring>
#include <deque>
#include <future>
#include <mutex>
#include <optional>
#include <system_error>
#include <utility>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "absl/strings/strip.h"
#include "base/no_thread.h"
#include "base/status.h"
#include "job/update/wire.h"
#include "loader/checkpoint/manifest_wire.h"
#include "loader/checkpoint/messages.h"
#include "loader/checkpoint/names.h"

namespace weightlift {
namespace {

constexpr std::string_view kPublishedConfig = "config.json";
constexpr size_t kMostReadsAtOnce = 4;

std::string FolderOfVersions(const std::string& publisher) {
  const PeerAddress peer = PeerAddress::Parse(publisher).value_or(PeerAddress());
  const std::string host = NetworkAddress::Parse(peer.network).value_or(NetworkAddress()).host;
  const bool is_ipv6 = host.find(':') != std::string::npos;
  const uint64_t id = HashOfChunk(std::as_bytes(std::span(publisher)));
  return absl::StrCat("published://", is_ipv6 ? "[" : "", host, is_ipv6 ? "]/" : "/",
                      absl::Hex(static_cast<uint32_t>(id), absl::kZeroPad8), "/");
}

// One rank's snapshot, or the config, which has no rank.
class PublishedFile final : public File {
 public:
  PublishedFile(std::string path, PublishedVersion version, std::optional<size_t> rank)
      : path_(std::move(path)),
        identity_(path_ + "\nsnapshot"),
        version_(std::move(version)),
        rank_(rank) {}

  const std::string& path() const override { return path_; }
  uint64_t size() const override {
    return rank_ ? version_.layout->manifest.files()[*rank_].size : version_.layout->config.size();
  }
  const std::string& identity() const override { return identity_; }
  std::string stamp() const override { return identity_; }
  bool shared() const override { return true; }
  bool remote() const override { return true; }
  Route RouteFor(uint64_t /*offset*/, uint64_t /*bytes*/, Fallbacks& /*fallbacks*/) const override {
    return Route::kBuffered;
  }
  absl::Status CheckUnchanged() const override { return absl::OkStatus(); }

  absl::Status Read(uint64_t offset, Scatter into) const override {
    return ReadUntil({}, offset, into);
  }

  absl::Status ReadUntil(const std::stop_token& stop, uint64_t offset, Scatter into) const {
    internal::UpdateRequest request;
    request.mutable_pull()->set_version(version_.number);
    std::vector<std::span<std::byte>> parts;
    for (std::span<std::byte> rest : into) {
      if (offset + rest.size() > size()) return absl::DataLossError(path_ + " ends before that");
      for (; !rest.empty();
           offset += parts.back().size(), rest = rest.subspan(parts.back().size())) {
        internal::WantedChunk& chunk = *request.mutable_pull()->add_chunks();
        parts.push_back(rest.first(std::min<uint64_t>(rest.size(), kUpdateChunkBytes)));
        chunk.set_offset(offset);
        chunk.set_element_bytes(1);
        chunk.add_shape(parts.back().size());
        chunk.add_strides(1);
        if (!rank_) std::memcpy(rest.data(), &version_.layout->config[offset], parts.back().size());
      }
    }
    if (!rank_) return absl::OkStatus();
    const std::string& address = version_.layout->ranks[*rank_];
    return OfPublisher(Pull(address, request, parts, stop), address);
  }

 private:
  absl::Status Pull(const std::string& address, const internal::UpdateRequest& request,
                    std::span<const std::span<std::byte>> parts,
                    const std::stop_token& stop) const {
    WL_ASSIGN_OR_RETURN(const auto stream, MessageStream::Dial(address, stop));
    WL_RETURN_IF_ERROR(stream->Send(request.SerializeAsString()));
    for (const std::span<std::byte> part : parts) {
      WL_ASSIGN_OR_RETURN(const internal::UpdateReply reply, NextReply(*stream));
      WL_RETURN_IF_ERROR(stream->Read(part));
      if (HashOfChunk(part) != reply.chunk().hash())
        return absl::DataLossError(path_ + " was garbled on its way");
    }
    return absl::OkStatus();
  }

  const std::string path_;
  const std::string identity_;
  const PublishedVersion version_;
  const std::optional<size_t> rank_;
};

// A ReadQueue with a thread for each of its first few reads. They end in order.
class PullQueue final : public ReadQueue {
 public:
  ~PullQueue() override { stop_.request_stop(); }

  absl::Status Submit(int tag, const File& file, Route /*route*/, uint64_t offset,
                      Scatter into) override {
    reads_.push_back(
        {tag, dynamic_cast<const PublishedFile*>(&file), offset, {into.begin(), into.end()}});
    return StartMore();
  }

  absl::StatusOr<int> Wait() override {
    WL_RETURN_IF_ERROR(reads_.front().result.get());
    const int tag = reads_.front().tag;
    reads_.pop_front();
    WL_RETURN_IF_ERROR(StartMore());
    return tag;
  }

  void Abort() override { stop_.request_stop(); }

 private:
  // A read that has been submitted.
  struct PendingRead {
    int tag = 0;
    const PublishedFile* file = nullptr;
    uint64_t offset = 0;
    std::vector<std::span<std::byte>> into;
    std::future<absl::Status> result;
  };

  absl::Status StartMore() try {
    for (size_t i = 0; i < std::min(reads_.size(), kMostReadsAtOnce); ++i) {
      PendingRead& read = reads_[i];
      if (read.result.valid()) continue;
      read.result = std::async(std::launch::async, &PublishedFile::ReadUntil, read.file,
                               stop_.get_token(), read.offset, Scatter(read.into));
    }
    return absl::OkStatus();
  } catch (const std::system_error& error) {
    return NoThread(error);
  }

  std::stop_source stop_;
  std::deque<PendingRead> reads_;
};

// The Storage of one publisher. It remembers the last version that it has found.
class PublishedStorage final : public Storage {
 public:
  PublishedStorage(std::string publisher, std::function<absl::Status(const std::string&)> allowed,
                   PublishedVersion found)
      : publisher_(std::move(publisher)), allowed_(std::move(allowed)), found_(std::move(found)) {}

  absl::StatusOr<Scan> ScanAt(const std::string& path) {
    WL_ASSIGN_OR_RETURN(const PublishedVersion version, VersionAt(path));
    std::vector<StoredFile> files = version.layout->manifest.files();
    for (StoredFile& file : files) {
      WL_ASSIGN_OR_RETURN(const auto opened, Open(JoinPath(path, file.name)));
      file = {.name = file.name, .size = file.size, .identity = opened->identity(), .remote = true};
    }
    WL_ASSIGN_OR_RETURN(Manifest manifest,
                        Manifest::Create(std::move(files), version.layout->manifest.tensors()));
    return Scan{.manifest = std::move(manifest), .shared = true, .checkpoint = path};
  }

  absl::StatusOr<EntryKind> Stat(const std::string& path) override {
    WL_ASSIGN_OR_RETURN(const PublishedVersion version, VersionAt(path));
    if (path == PublishedPath(publisher_, version.number)) return EntryKind::kFolder;
    WL_RETURN_IF_ERROR(Open(path).status());
    return EntryKind::kFile;
  }

  absl::StatusOr<std::vector<std::string>> List(const std::string& folder) override {
    WL_ASSIGN_OR_RETURN(const PublishedVersion version, VersionAt(folder));
    std::vector<std::string> names;
    if (!version.layout->config.empty()) names.emplace_back(kPublishedConfig);
    for (const StoredFile& file : version.layout->manifest.files()) names.push_back(file.name);
    std::ranges::sort(names);
    return names;
  }

  absl::StatusOr<std::unique_ptr<File>> Open(const std::string& path) override {
    WL_ASSIGN_OR_RETURN(const PublishedVersion version, VersionAt(path));
    const std::string name = path.substr(path.rfind('/') + 1);
    if (name == kPublishedConfig && !version.layout->config.empty())
      return std::make_unique<PublishedFile>(path, version, std::nullopt);
    const std::vector<StoredFile>& files = version.layout->manifest.files();
    const auto found = std::ranges::find(files, name, &StoredFile::name);
    if (found == files.end()) return absl::NotFoundError(Printable(path) + " is not published");
    return std::make_unique<PublishedFile>(path, version, found - files.begin());
  }

  std::unique_ptr<ReadQueue> NewQueue(int /*depth*/, Fallbacks& /*fallbacks*/) override {
    return std::make_unique<PullQueue>();
  }

 private:
  absl::StatusOr<PublishedVersion> VersionAt(const std::string& path) {
    std::string_view rest = path;
    uint64_t number = 0;
    if (!absl::ConsumePrefix(&rest, FolderOfVersions(publisher_)) ||
        !absl::SimpleAtoi(rest.substr(0, rest.find('/')), &number) || number == 0) {
      return Refusal(Printable(path), " is no version of the request's publisher");
    }
    if (allowed_) WL_RETURN_IF_ERROR(allowed_(path));
    const std::scoped_lock lock(mutex_);
    if (found_.number != number) {
      WL_ASSIGN_OR_RETURN(found_, PublishedVersion::Await(publisher_, number, /*exactly=*/true,
                                                          absl::ZeroDuration(), found_.layout, {}));
    }
    return found_;
  }

  const std::string publisher_;
  const std::function<absl::Status(const std::string&)> allowed_;
  std::mutex mutex_;
  PublishedVersion found_;
};

Source SourceOver(const std::shared_ptr<PublishedStorage>& storage) {
  return {.storage = storage, .scan = std::bind_front(&PublishedStorage::ScanAt, storage)};
}

}  // namespace

absl::StatusOr<PublishedVersion> PublishedVersion::Await(const std::string& publisher,
                                                         uint64_t version, bool exactly,
                                                         absl::Duration timeout,
                                                         std::shared_ptr<const Layout> known,
                                                         const std::stop_token& stop) {
  internal::UpdateRequest request;
  request.mutable_await()->set_version(version);
  request.mutable_await()->set_exactly(exactly);
  request.mutable_await()->set_seconds(absl::ToDoubleSeconds(timeout));
  if (known != nullptr) request.mutable_await()->set_known_layout(known->id);
  const auto stream = MessageStream::Dial(publisher, stop);
  const absl::StatusOr<internal::UpdateReply> reply =
      stream.ok() ? Ask(**stream, request) : stream.status();
  WL_RETURN_IF_ERROR(OfPublisher(reply.status(), publisher));
  const internal::UpdateReply::Found& found = reply->found();
  if (known != nullptr && known->id == found.layout_id())
    return PublishedVersion{found.version(), std::move(known)};
  internal::PublishedLayout layout;
  if (HashOfChunk(std::as_bytes(std::span(found.layout()))) != found.layout_id() ||
      !layout.ParseFromString(found.layout())) {
    return absl::DataLossError("the publisher's list of tensors was garbled on its way");
  }
  WL_ASSIGN_OR_RETURN(Manifest manifest, DecodeManifest(layout.manifest()));
  return PublishedVersion{
      found.version(),
      std::make_shared<const Layout>(found.layout_id(), std::move(manifest), layout.config(),
                                     std::vector(layout.ranks().begin(), layout.ranks().end()))};
}

std::string PublishedPath(const std::string& publisher, uint64_t version) {
  return absl::StrCat(FolderOfVersions(publisher), version);
}

Source PublishedSource(const std::string& publisher,
                       std::function<absl::Status(const std::string& path)> allowed) {
  return SourceOver(
      std::make_shared<PublishedStorage>(publisher, std::move(allowed), PublishedVersion()));
}

Source PublishedSource(const std::string& publisher, PublishedVersion version) {
  return SourceOver(std::make_shared<PublishedStorage>(publisher, nullptr, std::move(version)));
}

}  // namespace weightlift
