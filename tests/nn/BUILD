load("//tests:unit_test.bzl", "unit_test")

unit_test(
    name = "nn",
    deps = [
        "//kernels/cpu",
        "//kernels/cuda:own_kernels",
        "//tools/selftest",
    ],
)
