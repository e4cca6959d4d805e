#pragma once

#include <curl/curl.h>

#include <array>
#include <memory>
#include <string>
#include <string_view>

#include "loader/storage/http/http_try.h"

namespace weightlift {

// The libcurl easy handle that runs one HttpTry. For one thread.
class CurlTransfer {
 public:
  explicit CurlTransfer(std::shared_ptr<HttpTry> attempt);
  CurlTransfer(const CurlTransfer&) = delete;
  CurlTransfer& operator=(const CurlTransfer&) = delete;

  // Null if it could not be set up, and then the try has its error.
  CURL* handle() const { return try_->error.ok() ? handle_.get() : nullptr; }
  const std::shared_ptr<HttpTry>& attempt() const { return try_; }

  // Puts the outcome in the try.
  void End(CURLcode code);

 private:
  template <typename T>
  void Set(CURLoption option, T value);
  void SetRequest();
  void SetRoute();
  void SetLimit();
  void AddHeader(const std::string& name, const std::string& value);

  bool UsesProxy() const;
  bool MayConnect(Zone zone);
  bool MaySend(const std::string& peer_ip, const std::string& own_ip);

  void TakeHeader(std::string_view line);
  bool TakeBody(std::string_view bytes);
  bool BeginBody();
  // Returns whether `status` is OK, and else makes it the try's permanent error.
  bool Accept(absl::Status status);
  std::string Describe(CURLcode code) const;

  const std::shared_ptr<HttpTry> try_;
  std::array<char, CURL_ERROR_SIZE> detail_{};
  std::unique_ptr<curl_slist, decltype(&curl_slist_free_all)> headers_{nullptr,
                                                                       curl_slist_free_all};
  std::unique_ptr<CURLU, decltype(&curl_url_cleanup)> url_{curl_url(), curl_url_cleanup};
  std::unique_ptr<CURL, decltype(&curl_easy_cleanup)> handle_{curl_easy_init(), curl_easy_cleanup};
  std::string proxy_;
  absl::Status refusal_;  // Why the try's ConnectLimit refused an address.
  bool body_begun_ = false;
  bool to_sink_ = false;
  bool cut_ = false;
};

}  // namespace weightlift
