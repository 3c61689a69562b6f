package(default_visibility = [
    "//tests:__subpackages__",
])

cc_library(
    name = "reduction",
    srcs = ["reduction.cc"],
    hdrs = ["reduction.h"],
    copts = ["-O3"],
    implementation_deps = ["@conda//:highway"],
    deps = [
        "//base",
        "//proto:collective",
    ],
)

cc_library(
    name = "services",
    srcs = [
        "collective_service.cc",
        "cut.cc",
        "findings.cc",
        "model_share.cc",
        "plan_service.cc",
        "script_service.cc",
        "table_gradients.cc",
    ],
    hdrs = [
        "collective_service.h",
        "cut.h",
        "findings.h",
        "model_share.h",
        "plan_service.h",
        "script_service.h",
        "services.h",
        "table_gradients.h",
    ],
    deps = [
        ":reduction",
        "//base",
        "//job",
        "//proto:control",
        "//proto:exchange",
        "//protocol:collective",
        "//protocol:half_pull",
        "//protocol:layout",
        "//protocol:plan",
        "//protocol:script",
        "//protocol:starting_weights",
        "//store",
        "//store:key_service",
    ],
)

cc_library(
    name = "worker_port",
    srcs = ["worker_port.cc"],
    hdrs = ["worker_port.h"],
    deps = [
        "//base",
        "//job",
        "//net",
        "//store",
    ],
)

cc_binary(
    name = "lockstep-server",
    srcs = [
        "main.cc",
    ],
    visibility = ["//:__pkg__"],
    deps = [
        ":services",
        ":worker_port",
        "//base",
        "//base:host",
        "//job",
        "//job:environment",
        "//net",
        "//node:meter",
        "//node:scheduler_link",
        "//node:sigterm",
        "//node:tensor_socket",
        "//store:work_sharing",
        "@conda//:glog",
    ],
)
