package(default_visibility = ["//tests:__subpackages__"])

cc_library(
    name = "update",
    srcs = ["update.cc"],
    hdrs = ["update.h"],
    deps = [
        "//base",
        "//kvstore:plan",
        "@conda//:highway",
    ],
)

cc_library(
    name = "core",
    srcs = [
        "core.cc",
        "round.cc",
        "store.cc",
    ],
    hdrs = [
        "core.h",
        "round.h",
        "store.h",
    ],
    deps = [
        ":update",
        "//kvstore:layout",
        "//kvstore:plan",
        "//proto:exchange",
    ],
)

cc_library(
    name = "worker_port",
    srcs = ["worker_port.cc"],
    hdrs = ["worker_port.h"],
    deps = [
        ":core",
        "//kvstore:tensor_socket",
        "//net",
    ],
)

cc_binary(
    name = "lockstep-server",
    srcs = [
        "driver.cc",
        "driver.h",
        "main.cc",
    ],
    visibility = ["//:__pkg__"],
    deps = [
        ":worker_port",
        "//net:scheduler_link",
    ],
)
