cc_library(
    name = "reference",
    srcs = glob(["*.cc"]) + [
        "activation.h",
        "window.h",
    ],
    hdrs = ["reference.h"],
    copts = [
        "-O3",
    ],
    visibility = [
        "//kernels:__subpackages__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = ["//kernels:host_device"],
)
