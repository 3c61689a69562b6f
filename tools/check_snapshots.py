"""Refuses a field that its class's Serialize leaves out, since a scheduler that takes over would lose it.

Takes the headers to check. References and constants are exempt, and so is a field whose comment says
"Not in snapshots": on its own line, or above it in the same paragraph.
"""

import re
import sys
from collections.abc import Iterator
from pathlib import Path

_CLASS = re.compile(r"^( *)(?:class|struct) (\w+)[^;{]*\{\n(.*?)^\1\};", re.MULTILINE | re.DOTALL)
_FIELD = re.compile(r"(?!const .*_\b|using |static |enum )[\w:]+(?:<.*>)?\*? (\w+)(?: = .*|\{.*\})?;")
_EXEMPT = "Not in snapshots"


def fields_of(body: str, indent: str) -> Iterator[str]:
    for paragraph in body.split("\n\n"):
        is_exempt = False
        for line in paragraph.splitlines():
            code, _, comment = line.removeprefix(indent).partition("//")
            is_exempt |= _EXEMPT in comment and not code
            code = re.sub(r"^const (?=\w+\*)", "", code.rstrip())  # A pointer to a constant is none.
            if (field := _FIELD.fullmatch(code)) and not is_exempt and _EXEMPT not in comment:
                yield field[1]


def unlisted_fields(header: str, source: str) -> Iterator[str]:
    for indent, name, body in _CLASS.findall(header):
        yield from unlisted_fields(body, source)
        own = _CLASS.sub("", body)
        if "void Serialize(" not in own:
            continue
        text = source.partition(f"void {name}::Serialize(")[2] or own.partition("void Serialize(")[2]
        listed = re.findall(r"\w+", re.split(r"; \}\n|\n *\}\n(?:\n|$| private:)", text)[0])
        yield from (f"{name}::{field}" for field in fields_of(own, indent + "  ") if field not in listed)


def main() -> None:
    problems = []
    for header in map(Path, sys.argv[1:]):
        source = header.with_suffix(".cc")
        fields = unlisted_fields(header.read_text(), source.read_text() if source.exists() else "")
        problems += [f"{header}: Serialize leaves out {field}" for field in fields]
    sys.exit("\n".join(problems) or None)


if __name__ == "__main__":
    main()
