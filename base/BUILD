package(default_visibility = ["//visibility:public"])

exports_files([
    "bfloat16.h",
    "cuda_mark.h",
    "random.h",
])

cc_library(
    name = "base",
    srcs = [
        "element_type.cc",
        "file.cc",
        "random.cc",
        "status.cc",
        "text.cc",
    ],
    hdrs = [
        "bfloat16.h",
        "bytes.h",
        "clock.h",
        "cuda_mark.h",
        "element_type.h",
        "file.h",
        "random.h",
        "shape.h",
        "status.h",
        "text.h",
    ],
    copts = [
        "-O3",
    ],
    implementation_deps = ["@conda//:highway"],
    deps = [
        ":sanitizer_defaults",
        "@conda//:abseil",
        "@conda//:glog",
    ],
)

cc_library(
    name = "file_watch",
    srcs = ["file_watch.cc"],
    hdrs = ["file_watch.h"],
    deps = [
        ":base",
        "@conda//:abseil",
    ],
)

cc_library(
    name = "console",
    srcs = ["console.cc"],
    hdrs = ["console.h"],
    deps = [":base"],
)

cc_library(
    name = "host",
    srcs = [
        "host.cc",
        "limits.cc",
    ],
    hdrs = [
        "host.h",
        "limits.h",
    ],
    deps = [
        ":base",
        "@conda//:abseil",
        "@conda//:glog",
    ],
)

cc_library(
    name = "task_queue",
    srcs = ["task_queue.cc"],
    hdrs = ["task_queue.h"],
    deps = ["@conda//:abseil"],
)

cc_library(
    name = "weight_files",
    srcs = [
        "mxnet_params.cc",
        "safetensors.cc",
    ],
    hdrs = [
        "mxnet_params.h",
        "safetensors.h",
    ],
    deps = [
        ":base",
        "@conda//:abseil",
        "@conda//:json",
    ],
)

cc_library(
    name = "sanitizer_defaults",
    srcs = ["sanitizer_defaults.cc"],
    alwayslink = True,
)

cc_library(
    name = "unicode",
    srcs = ["unicode.cc"],
    hdrs = ["unicode.h"],
    deps = ["@conda//:utf8proc"],
)
