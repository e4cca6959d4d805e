// A plain TLS stream: OpenSSL on one blocking socket, with the cipher that weightlift uses.
//
// Usage: tls_probe receive PORT
//        tls_probe send PORT HOST SECONDS    prints the rate, as "1.234 GB/s"
#include <openssl/ssl.h>

#include <cstdio>
#include <string>
#include <vector>

#include "absl/log/check.h"
#include "base/clock.h"
#include "base/units.h"
#include "transport/tcp/tcp_stream.h"

namespace weightlift {
namespace {

void Probe(const std::vector<std::string>& words) {
  const bool sends = words[0] == "send";
  const TlsContext context = NewTlsContext(TlsIdentity::New().value()).value();
  SSL_CTX_set_read_ahead(context.get(), 0);
  SSL_CTX_clear_mode(context.get(), SSL_MODE_ENABLE_PARTIAL_WRITE);
  BIO* socket = sends ? BIO_new_connect((words[2] + ":" + words[1]).c_str())
                      : BIO_new_accept(("0.0.0.0:" + words[1]).c_str());
  CHECK_EQ(BIO_do_handshake(socket), 1);
  if (!sends) {
    std::puts("listening");
    std::fflush(stdout);
    CHECK_EQ(BIO_do_accept(socket), 1);
  }
  const std::unique_ptr<SSL, void (*)(SSL*)> ssl(SSL_new(context.get()), SSL_free);
  SSL_set_bio(ssl.get(), socket, socket);
  CHECK_EQ(sends ? SSL_connect(ssl.get()) : SSL_accept(ssl.get()), 1);
  std::vector<char> buffer(128 * kKiB);  // As iperf3's.
  const auto size = static_cast<int>(buffer.size());
  while (!sends && SSL_read(ssl.get(), buffer.data(), size) > 0) {
  }
  if (!sends) return;
  const absl::Time start = SteadyNow();
  double bytes = 0;
  for (; SteadyNow() - start < absl::Seconds(std::stod(words[3])); bytes += size) {
    CHECK_EQ(SSL_write(ssl.get(), buffer.data(), size), size);
  }
  std::printf("%.3f GB/s\n", bytes / absl::ToDoubleSeconds(SteadyNow() - start) / 1e9);
}

}  // namespace
}  // namespace weightlift

int main(int argc, char** argv) {
  CHECK(argc == 3 || argc == 5) << "usage: tls_probe receive PORT | send PORT HOST SECONDS";
  weightlift::Probe({argv + 1, argv + argc});
}
