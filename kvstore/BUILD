package(default_visibility = [
    "//checkpoint:__pkg__",
    "//client:__pkg__",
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
    hdrs = [
        "key_layout.h",
        "layout.h",
    ],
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
    name = "compression",
    srcs = ["compression.cc"],
    hdrs = ["compression.h"],
    copts = ["-O3"],
    deps = [
        "//base",
        "//proto:tensor",
        "@conda//:highway",
    ],
)

cc_library(
    name = "meter",
    srcs = ["meter.cc"],
    hdrs = ["meter.h"],
    deps = [
        "//base:host",
        "//proto:control",
    ],
)

cc_library(
    name = "client",
    srcs = [
        "client.cc",
        "client_core.cc",
        "control_thread.cc",
        "row_list.cc",
        "server_links.cc",
    ],
    hdrs = [
        "client.h",
        "client_core.h",
        "control_thread.h",
        "row_list.h",
        "server_links.h",
    ],
    visibility = [
        "//client:__pkg__",
        "//tests:__subpackages__",
        "//tools:__subpackages__",
        "//worker:__pkg__",
    ],
    deps = [
        ":compression",
        ":meter",
        ":plan",
        ":tensor_socket",
        "//net:scheduler_link",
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
