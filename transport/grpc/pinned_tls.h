#pragma once

#include <grpcpp/security/credentials.h>

#include <memory>
#include <string>

#include "transport/tls_identity.h"

namespace weightlift {

// Credentials for a client that accepts only the server certificate with this pin, and shows `own`
// if asked.
std::shared_ptr<grpc::ChannelCredentials> PinnedCredentials(const TlsIdentity& own,
                                                            const std::string& pin);

}  // namespace weightlift
