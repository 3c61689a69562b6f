"""The lint's own checks."""

import json
import subprocess
import sys

from support.jobs import ROOT


def rule(name, **attributes):
    listed = [{"name": key, "stringListValue": labels} for key, labels in attributes.items()]
    return json.dumps({"rule": {"name": name, "attribute": listed}})


def test_only_headers_of_a_target_and_of_its_direct_dependencies_may_be_included(tmp_path):
    (tmp_path / "a").mkdir()
    includes = ['"a/own.h"', '"b/near.h"', '"c/far.h"', '"b/private.h"', "<zmq.hpp>", "<zlib.h>", "<vector>"]
    (tmp_path / "a/a.cc").write_text("".join(f"#include {name}\n" for name in includes))
    rules = [
        rule("//a:a", srcs=["//a:a.cc", "//a:own.h"], deps=["//b:b"], implementation_deps=["@conda//:zlib"]),
        rule("//b:b", srcs=["//b:private.h"], hdrs=["//b:near.h"], deps=["//c:c", "@conda//:zeromq"]),
        rule("//c:c", hdrs=["//c:far.h"]),
    ]
    command = [sys.executable, ROOT / "tools/check_includes.py"]
    done = subprocess.run(command, cwd=tmp_path, input="\n".join(rules), capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.splitlines() == [
        "a/a.cc includes c/far.h, but //a:a does not depend on //c:c",
        "a/a.cc includes b/private.h, which no target offers",
        "a/a.cc includes zmq.hpp, but //a:a does not depend on @conda//:zeromq",
    ]


def test_a_field_that_no_snapshot_has_is_named(tmp_path):
    (tmp_path / "a.h").write_text(
        "class A {\n public:\n  void Serialize(Snapshot& snapshot);\n\n private:\n"
        "  struct B {\n    void Serialize(Snapshot& snapshot) { snapshot(x); }\n\n    int x = 0;\n    bool y;\n  };\n\n"
        "  Context& context_;\n  const int limit_;\n  std::map<int, B> kept_;\n  const Member* leader_ = nullptr;\n"
        "  int cache_;  // Not in snapshots.\n};\n"
    )
    (tmp_path / "a.cc").write_text("void A::Serialize(Snapshot& snapshot) {\n  snapshot(kept_);\n}\n\nint leader_;\n")
    command = [sys.executable, ROOT / "tools/check_snapshots.py", "a.h"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=60)
    assert done.returncode == 1
    assert done.stderr.splitlines() == ["a.h: Serialize leaves out B::y", "a.h: Serialize leaves out A::leader_"]
