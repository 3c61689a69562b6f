load("//tests:unit_test.bzl", "unit_test")

unit_test(
    name = "client",
    deps = [
        "//base",
        "//client:collectives",
        "//client:connections",
        "//client:plans",
        "//server:reduction",
        "//server:services",
        "//tests/support:fixtures",
    ],
)
