load("//tests:unit_test.bzl", "unit_test")

unit_test(
    name = "cpu",
    deps = [
        "//base",
        "//kernels/cpu",
        "//kernels/reference",
        "@conda//:highway",
    ],
)
