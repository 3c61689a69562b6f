cc_library(
    name = "device",
    hdrs = [
        "device.h",
        "device_ptr.h",
        "kernels.h",
        "specs.h",
    ],
    visibility = [
        "//feed:__pkg__",
        "//kernels:__subpackages__",
        "//nn:__subpackages__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
        "//worker:__pkg__",
    ],
    deps = ["//base"],
)

cc_library(
    name = "host_device",
    srcs = ["host_device.cc"],
    hdrs = ["host_device.h"],
    visibility = [
        "//kernels:__subpackages__",
        "//tests:__subpackages__",
    ],
    deps = [":device"],
)
