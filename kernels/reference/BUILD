cc_library(
    name = "reference",
    srcs = glob(["*.cc"]) + [
        "activation.h",
        "widened.h",
    ],
    hdrs = [
        "reference.h",
        "window.h",
    ],
    copts = [
        "-O3",
    ],
    visibility = [
        "//kernels:__subpackages__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
    ],
    deps = [
        "//base",
        "//kernels:device",
        "//kernels:host_device",
    ],
)
