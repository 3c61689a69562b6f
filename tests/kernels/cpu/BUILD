load("//tests:unit_test.bzl", "unit_test")

cc_library(
    name = "against_reference",
    testonly = True,
    hdrs = ["against_reference.h"],
    deps = [
        "//base",
        "//kernels/cpu",
        "//kernels/reference",
        "//tests/support",
        "@conda//:highway",
    ],
)

unit_test(
    name = "cpu",
    deps = [
        ":against_reference",
        "//base",
        "//kernels/cpu",
    ],
)
