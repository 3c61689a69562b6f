load("//tests:unit_test.bzl", "unit_test")

package(default_testonly = True)

cc_library(
    name = "deferred_kernels",
    hdrs = ["deferred_kernels.h"],
    visibility = ["//tests:__subpackages__"],
    deps = ["//kernels:device"],
)

cc_library(
    name = "device",
    srcs = ["late_device.cc"],
    hdrs = ["late_device.h"],
    deps = [
        ":deferred_kernels",
        "//kernels/cpu",
    ],
)

cc_binary(
    name = "liblate_device.so",
    srcs = ["backend.cc"],
    linkshared = True,
    deps = [":device"],
)

unit_test(
    name = "late_device",
    deps = [":device"],
)
