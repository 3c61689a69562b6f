package(default_visibility = [
    "//checkpoint:__pkg__",
    "//client:__pkg__",
    "//engine:__pkg__",
    "//node:__pkg__",
    "//scheduler:__pkg__",
    "//server:__pkg__",
    "//store:__pkg__",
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
        "@conda//:abseil",
    ],
)

cc_library(
    name = "half_pull",
    srcs = ["half_pull.cc"],
    hdrs = ["half_pull.h"],
    copts = ["-O3"],
    visibility = ["//:__subpackages__"],
    deps = [
        ":layout",
        "//base",
    ],
)

cc_library(
    name = "compression",
    srcs = ["compression.cc"],
    hdrs = [
        "compression.h",
        "shared_values.h",
    ],
    copts = ["-O3"],
    implementation_deps = ["@conda//:highway"],
    deps = [
        "//base",
        "//proto:job",
        "//proto:tensor",
    ],
)

cc_library(
    name = "piece_batch",
    hdrs = ["piece_batch.h"],
    deps = [
        "//base",
        "//proto:keys",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "outcome",
    hdrs = ["outcome.h"],
    deps = [
        "//base",
        "//proto:control",
    ],
)

cc_library(
    name = "starting_weights",
    srcs = ["starting_weights.cc"],
    hdrs = ["starting_weights.h"],
    deps = [
        ":layout",
        "//base",
        "//base:weight_files",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "script",
    srcs = ["script.cc"],
    hdrs = ["script.h"],
    deps = [
        "//base:weight_files",
        "//proto:control",
    ],
)

cc_library(
    name = "cargo",
    hdrs = ["cargo.h"],
    deps = ["//proto:control"],
)

cc_library(
    name = "collective",
    hdrs = [
        "collective.h",
        "piece_slots.h",
    ],
    deps = ["//base"],
)
