load("//tests:unit_test.bzl", "unit_test")

unit_test(
    name = "base",
    deps = ["//base:weight_files"],
)
