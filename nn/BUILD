package(default_visibility = [
    "//engine:__pkg__",
    "//tests:__subpackages__",
    "//tools:__subpackages__",
    "//worker:__pkg__",
])

# One {name, text} for each model file, so that a worker needs no folder to find them.
genrule(
    name = "built_in_models",
    srcs = glob(["models/*.model"]),
    outs = ["built_in_models.inc"],
    cmd = """for file in $(SRCS); do
      printf '{"%s", R"model(' "$$(basename "$$file" .model)"; cat "$$file"; echo ')model"},'
    done >$@""",
)

cc_library(
    name = "model_file",
    srcs = [
        "built_in_models.inc",
        "expansion.cc",
        "expansion.h",
        "expression.cc",
        "model_file.cc",
    ],
    hdrs = [
        "expression.h",
        "model_file.h",
    ],
    deps = [
        "//base",
        "//proto:model",
        "@conda//:abseil",
        "@conda//:protobuf",
    ],
)

cc_library(
    name = "graph",
    hdrs = [
        "graph.h",
        "layer.h",
    ],
    deps = [
        "//base",
        "//kernels:device",
        "//proto:tensor",
    ],
)

cc_library(
    name = "build",
    srcs = glob(["layers/*"]) + [
        "build.cc",
        "builder.cc",
        "builder.h",
        "finish.cc",
        "finish.h",
    ],
    hdrs = ["build.h"],
    deps = [
        ":graph",
        ":model_file",
        "//base",
        "//kernels:device",
        "//proto:model",
        "@conda//:abseil",
        "@conda//:glog",
    ],
)

cc_library(
    name = "executor",
    srcs = [
        "executor.cc",
        "fusion.cc",
        "memory_plan.cc",
        "precision.cc",
    ],
    hdrs = [
        "executor.h",
        "fusion.h",
        "memory_plan.h",
        "precision.h",
    ],
    deps = [
        ":graph",
        "//kernels:device",
        "//protocol:half_pull",
        "@conda//:abseil",
        "@conda//:glog",
    ],
)
