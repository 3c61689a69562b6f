"""Compiles .proto files with the environment's protoc."""

def proto_cc_library(name, imports = []):
    """Makes a C++ library of `name`.proto.

    Args:
      name: the file's name without its extension, and the target's name.
      imports: the names of this package's files that it imports.
    """
    native.genrule(
        name = name + "_generated",
        srcs = [file + ".proto" for file in [name] + imports],
        outs = [name + ".pb.cc", name + ".pb.h"],
        cmd = "$(location @conda//:bin/protoc) --cpp_out=$(GENDIR) $(location %s.proto)" % name,
        tools = ["@conda//:bin/protoc"],
    )
    native.cc_library(
        name = name,
        srcs = [name + ".pb.cc"],
        hdrs = [name + ".pb.h"],
        copts = ["-w", "-O1"],
        deps = ["@conda//:protobuf"] + [":" + file for file in imports],
    )
