// Included ahead of every file in a sanitizer build. Abseil changes the layout of its containers
// when it sees a sanitizer, and the prebuilt Abseil, Protobuf and gRPC use the ordinary layout.
#pragma once

#include <absl/base/config.h>

#undef ABSL_HAVE_ADDRESS_SANITIZER
#undef ABSL_HAVE_THREAD_SANITIZER
