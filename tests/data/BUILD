load("//tests:unit_test.bzl", "unit_test")

unit_test(
    name = "data",
    deps = [
        "//data",
        "//tests/support:fixtures",
        "@conda//:abseil",
        "@conda//:highway",
        "@conda//:jpeg",
    ],
)
