load("//tests:unit_test.bzl", "unit_test")

unit_test(
    name = "tools",
    deps = ["//tools/launcher:hosts_file"],
)
