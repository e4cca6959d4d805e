load("//bazel:cc.bzl", "cc_library")

package(default_visibility = [
    "//cli:__subpackages__",
    "//job:__subpackages__",
    "//python:__subpackages__",
])

cc_library(
    name = "grpc",
    srcs = [
        "follower_end.cc",
        "follower_end.h",
        "group_session.cc",
        "heartbeat_client.cc",
        "heartbeat_client.h",
        "heartbeat_rpc.cc",
        "heartbeat_rpc.h",
        "heartbeat_service.cc",
        "heartbeat_service.h",
        "leader_end.cc",
        "leader_end.h",
        "membership.cc",
        "one_shot_channel.cc",
    ],
    hdrs = [
        "group_session.h",
        "host_role.h",
        "membership.h",
        "one_shot_channel.h",
    ],
    deps = [
        "//coordinator/server:worker_links",
        "//job",
        "//proto:one_shot_grpc",
        "//transport:socket_transport",
        "//worker/link",
    ],
)
