package(default_visibility = [
    "//tests:__subpackages__",
    "//tools:__subpackages__",
    "//worker:__pkg__",
])

# These have no socket, thread or clock of their own.

cc_library(
    name = "connections",
    hdrs = ["connections.h"],
    deps = [
        "//base",
        "//net",
        "//node:meter",
        "//proto:exchange",
    ],
)

cc_library(
    name = "row_list",
    srcs = ["row_list.cc"],
    hdrs = ["row_list.h"],
    deps = [
        "//base",
        "//protocol:layout",
    ],
)

cc_library(
    name = "plans",
    srcs = [
        "plan_client.cc",
        "task_queue.cc",
        "tensor_client.cc",
    ],
    hdrs = [
        "plan_client.h",
        "task_queue.h",
        "tensor_client.h",
    ],
    deps = [
        ":connections",
        ":row_list",
        "//job",
        "//protocol:compression",
        "//protocol:half_pull",
        "//protocol:layout",
        "//protocol:plan",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "scripts",
    srcs = [
        "courier.cc",
        "host_sums.cc",
        "round_client.cc",
        "script_client.cc",
        "step_reports.cc",
    ],
    hdrs = [
        "courier.h",
        "host_sums.h",
        "round_client.h",
        "script_client.h",
        "step_reports.h",
    ],
    copts = ["-O3"],
    deps = [
        ":connections",
        ":plans",
        "//protocol:compression",
        "//protocol:layout",
        "//protocol:script",
    ],
)

cc_library(
    name = "keys",
    srcs = [
        "key_client.cc",
        "key_files.cc",
        "key_queue.cc",
    ],
    hdrs = [
        "key_client.h",
        "key_files.h",
        "key_queue.h",
    ],
    deps = [
        ":connections",
        ":row_list",
        "//base:weight_files",
        "//protocol:compression",
        "//protocol:layout",
        "//protocol:piece_batch",
        "//protocol:starting_weights",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "collectives",
    srcs = [
        "call_book.cc",
        "collective_client.cc",
    ],
    hdrs = [
        "call_book.h",
        "collective_client.h",
    ],
    deps = [
        ":connections",
        "//base",
        "//proto:collective",
        "//protocol:collective",
        "//protocol:compression",
        "@conda//:abseil",
    ],
)

# These join them to a job.

cc_library(
    name = "job_connections",
    srcs = [
        "control_thread.cc",
        "job_connections.cc",
    ],
    hdrs = [
        "control_thread.h",
        "job_connections.h",
    ],
    deps = [
        ":connections",
        "//base",
        "//base:host",
        "//job",
        "//job:environment",
        "//net",
        "//node:meter",
        "//node:scheduler_link",
        "//node:sigterm",
        "//node:tensor_socket",
        "//proto:control",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "open_store",
    srcs = ["open_store.cc"],
    hdrs = ["open_store.h"],
    deps = [
        ":job_connections",
        ":keys",
        "//job",
        "//store:key_service",
    ],
)

cc_binary(
    name = "liblockstep.so",
    srcs = [
        "c_calls.cc",
        "c_calls.h",
        "c_collectives.cc",
        "c_script.cc",
        "c_store.cc",
        "include/lockstep/lockstep.h",
    ],
    additional_linker_inputs = ["exports.lds"],
    linkopts = [
        "-Wl,--version-script=$(location exports.lds)",
        "-Wl,-soname,liblockstep.so",
        # The process's own libgcc_s is used, and before GCC 12 it lacks the half-precision helpers.
        "-l:libgcc.a",
    ],
    linkshared = True,
    visibility = ["//:__pkg__"],
    deps = [
        ":collectives",
        ":connections",
        ":job_connections",
        ":keys",
        ":open_store",
        ":scripts",
        "//base",
        "@conda//:abseil",
        "@conda//:protobuf",
    ],
)
