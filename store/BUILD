package(default_visibility = [
    "//client:__pkg__",
    "//server:__pkg__",
    "//tests:__subpackages__",
])

cc_library(
    name = "work_sharing",
    srcs = ["work_sharing.cc"],
    hdrs = ["work_sharing.h"],
    deps = [
        "//base",
        "//base:host",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "update",
    srcs = ["update.cc"],
    hdrs = ["update.h"],
    implementation_deps = ["@conda//:highway"],
    deps = [
        ":work_sharing",
        "//base",
        "//protocol:plan",
    ],
)

cc_library(
    name = "store",
    srcs = [
        "dense_array.cc",
        "policy.cc",
        "round.cc",
        "row_table.cc",
        "store.cc",
    ],
    hdrs = [
        "dense_array.h",
        "entry.h",
        "policy.h",
        "round.h",
        "row_table.h",
        "service.h",
        "store.h",
    ],
    deps = [
        ":update",
        "//base",
        "//net",
        "//proto:control",
        "//proto:exchange",
        "//proto:tensor",
        "//protocol:compression",
        "//protocol:layout",
        "//protocol:outcome",
        "//protocol:plan",
        "//protocol:starting_weights",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "key_service",
    srcs = ["key_service.cc"],
    hdrs = ["key_service.h"],
    deps = [
        ":store",
        "//protocol:layout",
        "//protocol:piece_batch",
    ],
)
