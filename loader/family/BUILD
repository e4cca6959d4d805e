load("//bazel:cc.bzl", "cc_library")

genrule(
    name = "embed",
    srcs = glob(["*/*.json"]),
    outs = ["data_files.h"],
    cmd = """for f in $(SRCS); do
      printf '{"%s", "%s", R"json(' $$(basename $$(dirname $$f)) $$(basename $$f .json)
      cat $$f
      echo ')json"},'
    done > $@""",
)

cc_library(
    name = "family",
    srcs = [
        "catalogue.cc",
        "catalogue.h",
        "config_reader.cc",
        "config_reader.h",
        "coverage.cc",
        "coverage.h",
        "drafts.cc",
        "drafts.h",
        "family.cc",
        "layer_kinds.cc",
        "layer_kinds.h",
        "precision.cc",
    ],
    hdrs = [
        "family.h",
        "precision.h",
    ],
    textual_hdrs = ["data_files.h"],
    visibility = ["//loader:users"],
    deps = [
        "//base",
        "//base:json_tree",
        "//loader/checkpoint:manifest",
        "//loader/checkpoint:scan_steps",
        "//loader/layout:sharding",
        "//loader/storage",
        "//proto:layout",
        "@env//:re2",
    ],
)
