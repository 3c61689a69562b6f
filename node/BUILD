package(default_visibility = [
    "//client:__pkg__",
    "//server:__pkg__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
    "//worker:__pkg__",
])

cc_library(
    name = "meter",
    srcs = ["meter.cc"],
    hdrs = ["meter.h"],
    deps = [
        "//base",
        "//base:host",
        "//proto:control",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "scheduler_link",
    srcs = ["scheduler_link.cc"],
    hdrs = ["scheduler_link.h"],
    deps = [
        "//base",
        "//base:host",
        "//job",
        "//job:environment",
        "//net",
        "//protocol:cargo",
        "//protocol:outcome",
        "@conda//:glog",
    ],
)

cc_library(
    name = "sigterm",
    srcs = ["sigterm.cc"],
    hdrs = ["sigterm.h"],
)

cc_library(
    name = "tensor_socket",
    hdrs = ["tensor_socket.h"],
    deps = [
        "//net",
        "//proto:job",
        "//protocol:layout",
    ],
)
