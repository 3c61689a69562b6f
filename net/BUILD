package(default_visibility = [
    "//client:__pkg__",
    "//node:__pkg__",
    "//scheduler:__pkg__",
    "//server:__pkg__",
    "//store:__pkg__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
    "//worker:__pkg__",
])

cc_library(
    name = "protocol",
    hdrs = ["protocol.h"],
    deps = [
        "//base",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "session",
    hdrs = ["session.h"],
    deps = ["//base"],
)

cc_library(
    name = "net",
    srcs = [
        "address.cc",
        "local_socket.cc",
        "secret.cc",
        "shared_memory.cc",
        "shortcut.cc",
        "socket.cc",
        "uplink.cc",
    ],
    hdrs = [
        "address.h",
        "local_socket.h",
        "secret.h",
        "shared_memory.h",
        "shortcut.h",
        "socket.h",
        "uplink.h",
    ],
    deps = [
        ":protocol",
        ":session",
        "//base",
        "@conda//:abseil",
        "@conda//:glog",
        "@conda//:protobuf",
        "@conda//:sodium",
        "@conda//:zeromq",
    ],
)
