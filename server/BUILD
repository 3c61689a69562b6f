package(default_visibility = ["//tests:__subpackages__"])

cc_library(
    name = "update",
    srcs = [
        "optimizer.cc",
        "row_table.cc",
        "update.cc",
    ],
    hdrs = [
        "optimizer.h",
        "row_table.h",
        "update.h",
    ],
    deps = [
        "//base",
        "//kvstore:plan",
        "//kvstore:starting_weights",
        "@conda//:highway",
    ],
)

cc_library(
    name = "service",
    hdrs = ["service.h"],
    deps = [
        "//kvstore:compression",
        "//kvstore:tensor_socket",
        "//proto:control",
        "//proto:exchange",
    ],
)

cc_library(
    name = "core",
    srcs = [
        "core.cc",
        "cut.cc",
        "findings.cc",
        "findings.h",
        "round.cc",
        "store.cc",
    ],
    hdrs = [
        "core.h",
        "cut.h",
        "round.h",
        "store.h",
    ],
    deps = [
        ":service",
        ":update",
        "//job",
    ],
)

# A program that runs alone has it in its own process.
cc_library(
    name = "key_store",
    srcs = ["key_store.cc"],
    hdrs = ["key_store.h"],
    visibility = [
        "//client:__pkg__",
        "//tests:__subpackages__",
    ],
    deps = [
        ":service",
        ":update",
    ],
)

cc_library(
    name = "worker_port",
    srcs = ["worker_port.cc"],
    hdrs = ["worker_port.h"],
    deps = [
        ":service",
        "//job",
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
        ":core",
        ":key_store",
        ":worker_port",
        "//kvstore:meter",
        "//net:scheduler_link",
    ],
)
