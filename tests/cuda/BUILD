load("//tests:unit_test.bzl", "unit_test")

# Bazel skips it where there is no CUDA toolkit.
unit_test(
    name = "cuda",
    deps = [
        "//kernels:host_device",
        "//kernels/cuda",
        "//tests/late_device:deferred_kernels",
        "//tools/selftest",
    ],
)
