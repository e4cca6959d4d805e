workspace(name = "weightlift")

load("//bazel:repositories.bzl", "installed_headers", "installed_toolchain", "unused_rule_sets")

unused_rule_sets()

installed_toolchain(
    name = "env",
    versions = "//:environment.yml",
)

installed_headers(name = "headers")

register_toolchains("@env//:toolchain")
