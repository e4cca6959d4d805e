load("//bazel:proto.bzl", "cc_proto")

package(default_visibility = ["//visibility:public"])

cc_proto(
    name = "layout",
    src = "weightlift/v1/layout.proto",
)

cc_proto(
    name = "manifest",
    src = "weightlift/internal/manifest.proto",
)

cc_proto(
    name = "report",
    src = "weightlift/v1/report.proto",
)

cc_proto(
    name = "load",
    src = "weightlift/v1/load.proto",
    deps = [
        ":layout",
        ":report",
    ],
)

cc_proto(
    name = "boxes",
    src = "weightlift/internal/boxes.proto",
)

cc_proto(
    name = "exchange",
    src = "weightlift/internal/exchange.proto",
    deps = [":report"],
)

cc_proto(
    name = "control",
    src = "weightlift/internal/control.proto",
    deps = [
        ":boxes",
        ":exchange",
        ":layout",
        ":load",
    ],
)

cc_proto(
    name = "group",
    src = "weightlift/internal/group.proto",
    deps = [":control"],
)

cc_proto(
    name = "save",
    src = "weightlift/internal/save.proto",
)

cc_proto(
    name = "update",
    src = "weightlift/internal/update.proto",
    deps = [":load"],
)

cc_proto(
    name = "attach",
    src = "weightlift/v1/attach.proto",
    deps = [":load"],
)

cc_proto(
    name = "coordinator",
    src = "weightlift/v1/coordinator.proto",
    deps = [":load"],
)

cc_proto(
    name = "coordinator_grpc",
    src = "weightlift/v1/coordinator.proto",
    grpc = True,
    deps = [":coordinator"],
)

cc_proto(
    name = "fleet",
    src = "weightlift/internal/fleet.proto",
)

cc_proto(
    name = "fleet_grpc",
    src = "weightlift/internal/fleet.proto",
    grpc = True,
    deps = [":fleet"],
)

cc_proto(
    name = "one_shot",
    src = "weightlift/internal/one_shot.proto",
    deps = [
        ":control",
        ":load",
    ],
)

cc_proto(
    name = "one_shot_grpc",
    src = "weightlift/internal/one_shot.proto",
    grpc = True,
    deps = [":one_shot"],
)

# Only reflection uses it, and by name.
cc_proto(
    name = "health",
    src = "grpc/health/v1/health.proto",
    alwayslink = True,
)
