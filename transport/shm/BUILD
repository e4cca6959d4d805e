load("//bazel:cc.bzl", "cc_library")

package(default_visibility = ["//transport:__subpackages__"])

cc_library(
    name = "shm",
    srcs = [
        "shared_memory_transport.cc",
        "shm_socket.cc",
    ],
    hdrs = [
        "shared_memory_transport.h",
        "shm_socket.h",
    ],
    deps = [
        "//base:unix_socket",
        "//loader/device:shared_host_region",
        "//transport:peer_address",
        "//transport:port_core",
    ],
)
