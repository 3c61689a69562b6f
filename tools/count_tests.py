"""Prints `N passed, N failed, N skipped` for the reports that `tools/dev test` leaves in a folder."""

import json
import sys
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import unquote, urlparse
from xml.etree import ElementTree


def junit_results(path: Path) -> list[str]:
    results = []
    for case in ElementTree.parse(path).iter("testcase"):
        if case.find("failure") is not None or case.find("error") is not None:
            results.append("failed")
        elif case.find("skipped") is not None or case.get("status") == "notrun":
            results.append("skipped")
        else:
            results.append("passed")
    return results


def bazel_results(events: Path) -> Iterator[str]:
    """A target that did not build, or that crashed after its last report, is one failure."""
    for line in events.read_text().splitlines():
        event = json.loads(line)
        if "targetCompleted" in event["id"] and not event.get("completed", {}).get("success"):
            if event.get("aborted", {}).get("reason") != "SKIPPED":
                yield "failed"
            else:
                print(f"SKIPPED {event['id']['targetCompleted']['label']}: it needs a CUDA toolkit")
                yield "skipped"
        if result := event.get("testResult"):
            reports = [file["uri"] for file in result.get("testActionOutput", []) if file["name"] == "test.xml"]
            cases = [case for uri in reports for case in junit_results(Path(unquote(urlparse(uri).path)))]
            yield from cases
            if result["status"] != "PASSED" and "failed" not in cases:
                yield "failed"


def main(folder: Path) -> int:
    counts: Counter[str] = Counter()
    if (folder / "bazel.json").exists():
        counts.update(bazel_results(folder / "bazel.json"))
    counts.update(junit_results(folder / "pytest.xml") if (folder / "pytest.xml").exists() else ["failed"])
    summary = f"{counts['passed']} passed, {counts['failed']} failed, {counts['skipped']} skipped"
    (folder / "summary").write_text(summary + "\n")
    print(summary)
    return 1 if counts["failed"] or not counts["passed"] else 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
