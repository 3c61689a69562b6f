package(default_visibility = [
    "//feed:__pkg__",
    "//scheduler:__pkg__",
    "//server:__pkg__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
    "//worker:__pkg__",
])

cc_library(
    name = "plan",
    srcs = [
        "plan.cc",
        "tree.cc",
    ],
    hdrs = [
        "plan.h",
        "tree.h",
    ],
    deps = [
        "//base",
        "//proto:control",
    ],
)

cc_library(
    name = "layout",
    srcs = ["layout.cc"],
    hdrs = ["layout.h"],
    deps = [
        "//base",
        "//proto:tensor",
    ],
)

cc_library(
    name = "tensor_socket",
    hdrs = ["tensor_socket.h"],
    deps = [
        ":layout",
        "//net",
        "//proto:job",
    ],
)

cc_library(
    name = "client",
    srcs = [
        "client.cc",
        "client_core.cc",
    ],
    hdrs = [
        "client.h",
        "client_core.h",
    ],
    visibility = [
        "//tests:__subpackages__",
        "//tools:__subpackages__",
        "//worker:__pkg__",
    ],
    deps = [
        ":plan",
        ":tensor_socket",
        "//proto:exchange",
    ],
)

cc_library(
    name = "starting_weights",
    srcs = ["starting_weights.cc"],
    hdrs = ["starting_weights.h"],
    deps = [
        ":layout",
        "//base:weight_files",
    ],
)
