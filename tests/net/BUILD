load("//tests:unit_test.bzl", "unit_test")

unit_test(
    name = "net",
    deps = [
        "//base",
        "//net",
        "//net:session",
        "//proto:control",
        "@conda//:zeromq",
    ],
)
