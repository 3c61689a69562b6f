package(default_visibility = [
    "//tests:__subpackages__",
    "//tools:__subpackages__",
])

cc_library(
    name = "membership",
    srcs = ["membership.cc"],
    hdrs = ["membership.h"],
    deps = ["//kvstore:client"],
)

cc_library(
    name = "keys",
    srcs = [
        "key_client.cc",
        "key_files.cc",
        "key_links.cc",
        "key_queue.cc",
    ],
    hdrs = [
        "key_client.h",
        "key_files.h",
        "key_links.h",
        "key_queue.h",
    ],
    deps = [
        ":membership",
        "//base:weight_files",
        "//server:key_store",
    ],
)

cc_library(
    name = "passes",
    srcs = [
        "pass_client.cc",
        "slice_sums.cc",
    ],
    hdrs = [
        "pass_client.h",
        "slice_sums.h",
    ],
    copts = ["-O3"],
    deps = [":membership"],
)

cc_binary(
    name = "liblockstep.so",
    srcs = [
        "c_calls.cc",
        "c_calls.h",
        "c_store.cc",
        "c_trainer.cc",
        "include/lockstep/lockstep.h",
    ],
    additional_linker_inputs = ["exports.lds"],
    linkopts = [
        "-Wl,--version-script=$(location exports.lds)",
        "-Wl,-soname,liblockstep.so",
    ],
    linkshared = True,
    visibility = ["//:__pkg__"],
    deps = [
        ":keys",
        ":passes",
    ],
)
