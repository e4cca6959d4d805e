#include "loader/storage/s3/s3_folder.h"

#include <algorithm>
#include <deque>
#include <future>
#include <pugixml.hpp>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/strip.h"
#include "base/status.h"
#include "base/units.h"
#include "loader/cache/hasher.h"
#include "loader/storage/cloud/issuers.h"
#include "loader/storage/s3/s3_client.h"

namespace weightlift {
namespace {

// S3 takes parts from 5 MiB, and 10,000 of them.
constexpr uint64_t kPartBytes = 5 * kMiB;
constexpr uint64_t kMostParts = 10'000;
// The HTTP engine copies a request's body twice.
constexpr uint64_t kCopiesOfAPart = 3;

// One object's requests.
class S3Object {
 public:
  S3Object(std::shared_ptr<S3Client> client, const BucketKey& folder, const std::string& name)
      : client_(std::move(client)),
        where_{absl::StrCat(absl::StripSuffix(folder.shown, "/"), "/", name), folder.bucket,
               folder.key + name} {}

  // The server checks the body against its hash.
  absl::StatusOr<HttpResponse> Send(std::string method, std::string_view query,
                                    std::string body = "") const {
    Hasher hasher;
    hasher.Add(std::as_bytes(std::span(body)));
    WL_ASSIGN_OR_RETURN(const PublishedHash hash, hasher.FinishAsHex());
    absl::StatusOr<HttpResponse> response = client_->Call(
        where_,
        {.method = std::move(method),
         .url = absl::StrCat("/", PercentEncode(where_.key, true), query.empty() ? "" : "?", query),
         .headers = {{"Content-Type", "application/octet-stream"},
                     {"x-amz-content-sha256", hash.hex}},
         .body = std::move(body)});
    if (!response.ok()) return Annotate(response.status(), "cannot write");
    return response;
  }

  // The `field` of an answer that is a `root`. S3 may report a failure under the status 200.
  absl::StatusOr<std::string> Ask(std::string_view query, std::string body, const char* root,
                                  const char* field) const {
    WL_ASSIGN_OR_RETURN(const HttpResponse response, Send("POST", query, std::move(body)));
    pugi::xml_document xml;
    xml.load_buffer(response.body.data(), response.body.size());
    std::string value = xml.child(root).child_value(field);
    if (!value.empty()) return value;
    return UnexpectedAnswer(where_, response.status,
                            DescribeAnswer(response, xml.child("Error").child_value("Code")));
  }

  // A user who may not list or abort uploads leaves them to the bucket's lifecycle rule.
  void AbortUploads() const {
    const absl::StatusOr<HttpResponse> listed =
        client_->Call(where_, {.url = "/?" + EncodeForm({{"prefix", where_.key}}) + "&uploads="});
    if (!listed.ok()) return;
    pugi::xml_document xml;
    xml.load_buffer(listed->body.data(), listed->body.size());
    for (const pugi::xml_node upload : xml.document_element().children("Upload")) {
      if (upload.child_value("Key") != where_.key) continue;
      Send("DELETE", EncodeForm({{"uploadId", upload.child_value("UploadId")}})).IgnoreError();
    }
  }

 private:
  const std::shared_ptr<S3Client> client_;
  const BucketKey where_;
};

// A FileWriter that is one multipart upload. The object appears with Finish.
class Upload final : public FileWriter {
 public:
  Upload(S3Object object, std::string id, uint64_t size, uint64_t buffer_bytes)
      : object_(std::move(object)),
        id_(std::move(id)),
        part_bytes_(std::max(kPartBytes, CeilDiv(size, kMostParts))),
        most_in_flight_(std::max<uint64_t>(buffer_bytes / (kCopiesOfAPart * part_bytes_), 1)) {}

  absl::Status Append(std::span<const std::byte> bytes) override {
    while (!bytes.empty()) {
      if (part_.size() == part_bytes_) WL_RETURN_IF_ERROR(SendPart());
      const size_t count = std::min<size_t>(bytes.size(), part_bytes_ - part_.size());
      part_.reserve(part_bytes_);
      part_.append(reinterpret_cast<const char*>(bytes.data()), count);
      bytes = bytes.subspan(count);
    }
    return absl::OkStatus();
  }

  absl::Status Finish() override {
    WL_RETURN_IF_ERROR(SendPart());
    WL_RETURN_IF_ERROR(AwaitParts(0));
    const std::string parts =
        absl::StrCat("<CompleteMultipartUpload>", parts_xml_, "</CompleteMultipartUpload>");
    return object_
        .Ask(EncodeForm({{"uploadId", id_}}), parts, "CompleteMultipartUploadResult", "ETag")
        .status();
  }

 private:
  absl::Status SendPart() {
    WL_RETURN_IF_ERROR(AwaitParts(most_in_flight_ - 1));
    const std::string number = absl::StrCat(done_ + in_flight_.size() + 1);
    in_flight_.push_back(std::async(std::launch::async, &S3Object::Send, &object_, "PUT",
                                    EncodeForm({{"partNumber", number}, {"uploadId", id_}}),
                                    std::exchange(part_, "")));
    return absl::OkStatus();
  }

  absl::Status AwaitParts(size_t most_left) {
    while (in_flight_.size() > most_left) {
      const absl::StatusOr<HttpResponse> response = in_flight_.front().get();
      in_flight_.pop_front();
      WL_RETURN_IF_ERROR(response.status());
      absl::StrAppend(
          &parts_xml_, "<Part><PartNumber>", ++done_, "</PartNumber><ETag>",
          absl::StrReplaceAll(response->Header("etag"), {{"&", "&amp;"}, {"<", "&lt;"}}),
          "</ETag></Part>");
    }
    return absl::OkStatus();
  }

  const S3Object object_;
  const std::string id_;
  const uint64_t part_bytes_;
  const uint64_t most_in_flight_;
  std::string part_;
  uint64_t done_ = 0;
  std::string parts_xml_;
  std::deque<std::future<absl::StatusOr<HttpResponse>>> in_flight_;  // Last: they use the object.
};

// The WritableFolder of NewS3Folder.
class S3Folder final : public WritableFolder {
 public:
  S3Folder(BucketKey prefix, uint64_t buffer_bytes)
      : prefix_(std::move(prefix)), buffer_bytes_(buffer_bytes) {}

  absl::Status Lock() override { return absl::OkStatus(); }

  absl::StatusOr<std::unique_ptr<FileWriter>> NewFile(const std::string& name,
                                                      uint64_t size) override {
    S3Object object(client_, prefix_, name);
    WL_ASSIGN_OR_RETURN(std::string id,
                        object.Ask("uploads=", "", "InitiateMultipartUploadResult", "UploadId"));
    return std::make_unique<Upload>(std::move(object), std::move(id), size, buffer_bytes_);
  }

  absl::Status Put(const std::string& name, const std::string& contents,
                   const std::string& /*temporary*/) override {
    return S3Object(client_, prefix_, name).Send("PUT", "", contents).status();
  }

  absl::Status Link(const std::string& /*name*/, const std::string& /*new_name*/) override {
    return absl::UnimplementedError("an object has one name");
  }

  absl::Status Remove(const std::string& name) override {
    const S3Object object(client_, prefix_, name);
    object.AbortUploads();
    const absl::Status status = object.Send("DELETE", "").status();
    return absl::IsNotFound(status) ? absl::OkStatus() : status;
  }

 private:
  const std::shared_ptr<S3Client> client_ = NewS3Client();
  const BucketKey prefix_;
  const uint64_t buffer_bytes_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<WritableFolder>> NewS3Folder(const std::string& address,
                                                            uint64_t buffer_bytes) {
  WL_ASSIGN_OR_RETURN(BucketKey prefix, ParseBucketAddress(address));
  if (!prefix.key.empty() && !prefix.key.ends_with('/')) prefix.key += '/';
  return std::make_unique<S3Folder>(std::move(prefix), buffer_bytes);
}

}  // namespace weightlift
