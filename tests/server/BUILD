load("//tests:unit_test.bzl", "unit_test")

unit_test(
    name = "server",
    deps = [
        "//server:core",
        "//server:worker_port",
    ],
)
