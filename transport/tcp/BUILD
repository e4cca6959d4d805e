load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//bench:__pkg__",
    "//job/update:__pkg__",
    "//transport:__subpackages__",
])

cc_library(
    name = "tcp",
    srcs = [
        "acceptor.cc",
        "message_stream.cc",
        "tcp_link.cc",
        "tcp_listener.cc",
        "tcp_stream.cc",
        "tcp_wire.cc",
        "thread_group.cc",
    ],
    hdrs = [
        "acceptor.h",
        "message_stream.h",
        "tcp_link.h",
        "tcp_listener.h",
        "tcp_stream.h",
        "tcp_wire.h",
        "thread_group.h",
    ],
    deps = [
        "//transport:peer_address",
        "//transport:port_core",
        "//transport:tls_identity",
        "//transport/grpc:endpoint",
        "@env//:ssl",
    ],
)
