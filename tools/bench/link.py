"""Two network namespaces with a cable between them. Making them needs root."""

import secrets
import subprocess
from collections.abc import Iterator
from contextlib import contextmanager


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True, timeout=60)


class Link:
    INTERFACE = "cable"

    def __init__(self) -> None:
        self.names = [f"lockstep-bench-{secrets.token_hex(3)}-{side}" for side in (0, 1)]

    def address(self, side: int) -> str:
        return f"10.78.0.{side + 1}"

    def inside(self, side: int) -> list[str]:
        return ["ip", "netns", "exec", self.names[side]]


@contextmanager
def linked(gigabits: float | None = None) -> Iterator[Link]:
    """With `gigabits`, each direction is held to that rate."""
    link = Link()
    try:
        for name in link.names:
            _run(f"ip netns add {name}")
        _run(
            f"ip -n {link.names[0]} link add {link.INTERFACE} type veth "
            f"peer name {link.INTERFACE} netns {link.names[1]}"
        )
        for side, name in enumerate(link.names):
            _run(f"ip -n {name} address add {link.address(side)}/24 dev {link.INTERFACE}")
            for device in ("lo", link.INTERFACE):
                _run(f"ip -n {name} link set {device} up")
            if gigabits:
                _run(
                    f"tc -n {name} qdisc add dev {link.INTERFACE} root tbf rate {gigabits}gbit burst 512kb latency 20ms"
                )
        yield link
    finally:
        for name in link.names:
            subprocess.run(["ip", "netns", "delete", name], check=False, timeout=60)
