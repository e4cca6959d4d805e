package(default_visibility = ["//loader:users_of_pure_stages"])

cc_library(
    name = "sharding",
    srcs = [
        "cut.cc",
        "mesh.cc",
    ],
    hdrs = [
        "cut.h",
        "mesh.h",
        "sharding.h",
    ],
    deps = [
        "//loader/base",
        "//loader/checkpoint:manifest",
    ],
)

cc_library(
    name = "rules",
    srcs = [
        "apply.cc",
        "rules.cc",
    ],
    hdrs = [
        "apply.h",
        "rules.h",
    ],
    deps = [
        ":sharding",
        "//proto:layout",
        "@env//:re2",
        "@env//:simdjson",
    ],
)

cc_library(
    name = "boxes",
    srcs = ["boxes.cc"],
    hdrs = ["boxes.h"],
    deps = [
        ":sharding",
        "//proto:boxes",
    ],
)

cc_library(
    name = "testing",
    testonly = True,
    hdrs = ["testing.h"],
    deps = ["//loader/checkpoint:manifest"],
)

cc_test(
    name = "layout_test",
    size = "small",
    srcs = ["layout_test.cc"],
    deps = [
        ":boxes",
        ":rules",
        ":testing",
        "//loader/base:testing",
    ],
)
