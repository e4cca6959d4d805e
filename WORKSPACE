workspace(name = "weightlift")

load("//bazel:repositories.bzl", "installed_toolchain", "unused_rule_sets")

unused_rule_sets()

installed_toolchain(
    name = "env",
    versions = "//:environment.yml",
)

register_toolchains("@env//:toolchain")
