package(default_visibility = [
    "//client:__pkg__",
    "//kvstore:__pkg__",
    "//scheduler:__pkg__",
    "//server:__pkg__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
    "//worker:__pkg__",
])

cc_library(
    name = "protocol",
    hdrs = ["protocol.h"],
    deps = ["//base"],
)

cc_library(
    name = "net",
    srcs = [
        "address.cc",
        "secret.cc",
        "shared_memory.cc",
        "socket.cc",
        "uplink.cc",
    ],
    hdrs = [
        "address.h",
        "secret.h",
        "session.h",
        "shared_memory.h",
        "socket.h",
        "uplink.h",
    ],
    deps = [
        ":protocol",
        "//base",
        "@conda//:protobuf",
        "@conda//:sodium",
        "@conda//:zeromq",
    ],
)

cc_library(
    name = "scheduler_link",
    srcs = ["scheduler_link.cc"],
    hdrs = ["scheduler_link.h"],
    deps = [
        ":net",
        "//base:host",
        "//job:environment",
        "//proto:control",
    ],
)
