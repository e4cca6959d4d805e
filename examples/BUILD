cc_binary(
    name = "attach",
    srcs = ["attach.cc"],
    visibility = ["//tests:__pkg__"],
    deps = ["//worker/client"],
)
