workspace(name = "lockstep")

load("//third_party:conda.bzl", "conda_environment")
load("//third_party:cuda.bzl", "cuda_toolkit")

# Bazel's built-in WORKSPACE would download these three. With stand-ins it downloads nothing.
[local_repository(
    name = name,
    path = "third_party/stand_ins/" + name,
) for name in [
    "bazel_skylib",
    "rules_cc",
    "rules_python",
]]

conda_environment(
    name = "conda",
    build_file = "//third_party:conda.BUILD",
)

cuda_toolkit(
    name = "cuda",
    build_file = "//third_party:cuda.BUILD",
)
