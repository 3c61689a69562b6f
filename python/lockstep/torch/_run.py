"""This process's part in a run, which lasts through all of the script's jobs."""

import atexit
import contextlib
import os
import sys
import traceback
import warnings
from types import TracebackType
from typing import NoReturn, Protocol

import torch

from lockstep._library import Error, UsageError
from lockstep.torch import _format1, _snapshots, _trees
from lockstep.torch._alone import OwnNodes
from lockstep.torch._client import Client, Json, Tensors
from lockstep.torch._exits import Exits
from lockstep.torch._journal import Entry, Journal, Replay
from lockstep.torch._kept_files import keeping_files
from lockstep.torch._leader import Leadership
from lockstep.torch._stale import StaleWeights

_TAKEOVER_SECONDS = 10  # As in net/protocol.h.


class Holder(Protocol):
    """The job that is open."""

    def give(self, order: Json) -> tuple[Json, list[torch.Tensor]]: ...

    def adopt(self, tensors: Tensors) -> None: ...

    def is_in_loop(self) -> bool: ...

    def close(self) -> None: ...


class Run:
    current: "Run | None" = None

    def __init__(self, ready: Json) -> None:
        self._pid = os.getpid()
        self.own_nodes = None if os.environ.get("DMLC_PS_ROOT_URI") else OwnNodes()
        self.job: Holder | None = None
        self.jobs = 0  # That have begun.
        self.trained: list[Tensors] = []  # What each closed job has changed of its model, for a replay.
        self.is_exiting = False
        self.steps = 0  # Of all jobs.
        self.earlier_epochs = 0  # Of those that are closed.
        self.journal = Journal()
        self.replay: Replay | None = None
        self.state: Tensors = {}  # The starting weights; or while it catches up, what it has been sent.
        self.deferred: BaseException | None = None  # From where it could not be raised.
        self._warned: set[str] = set()
        self.stale = StaleWeights(self.warn)
        self._leadership = Leadership(self.warn)
        self._has_given_model = False
        self._replaying = contextlib.ExitStack()
        self._guard_exit()
        variables = self.own_nodes.variables if self.own_nodes else {}
        os.environ.update(variables)
        try:
            self.client = Client(ready, self._give, self._adopt, self._note_leading)
        finally:
            for name in variables:
                del os.environ[name]
        self.flags: Json = self.client.welcome["job"]
        self._has_last_checkpoint = False
        torch.set_num_threads(self.flags["threads"])
        purpose = self._want("WANT_JOURNAL")
        self.is_from_disk = purpose == "STATE"
        if purpose != "START":
            entries = self.journal.entries()
            self.replay = Replay(entries, self._fetch if purpose == "JOURNAL" else lambda: entries)
            self._replaying.enter_context(keeping_files(self.stale.are_in_model, self.warn))
            self._replaying.enter_context(warnings.catch_warnings())
            warnings.filterwarnings("ignore", ".*lr_scheduler.step.*")

    @classmethod
    def open_for(cls, ready: Json) -> "Run":
        """Closes the job that is open. A run of the script's own that has failed is followed by a new one."""
        run = cls.current
        if run is None or run._pid != os.getpid() or (run.own_nodes and run.client.exit_status() is not None):
            run = cls.current = Run(ready)
        elif run.job is not None:
            run.job.close()
        return run

    def _want(self, kind: str) -> str:
        parcel, self.state = self.client.want(kind)
        self.steps = int(parcel.get("step", 0))
        if _format1.PLACE in self.state:
            self.journal = _format1.OldCheckpoint(self.state).journal()
        elif _snapshots.JOURNAL in self.state:
            self.journal = Journal(self.state.pop(_snapshots.JOURNAL).numpy().tobytes())
        return parcel["purpose"]

    def _fetch(self) -> list[Entry]:
        self._want("WANT_STATE")
        return self.journal.entries()

    def journal_tensors(self) -> Tensors:
        return {_snapshots.JOURNAL: _trees.tensor_of(self.journal.content())}

    def _give(self, order: Json) -> tuple[Json, list[torch.Tensor]]:
        assert self.job is not None
        self._has_given_model |= order["purpose"] == "MODEL"
        return _snapshots.offer(self.journal_tensors()) if order["purpose"] == "JOURNAL" else self.job.give(order)

    def _adopt(self, tensors: Tensors) -> None:
        assert self.job is not None
        self.job.adopt(tensors)

    def is_leader(self) -> bool:
        if self.replay is None and not self.client.event.is_leader:
            self._leadership.note_denial(self.steps)
        return self.replay is None and bool(self.client.event.is_leader)

    def _note_leading(self) -> None:
        self._leadership.note_leading(self.steps)

    def end_replay(self) -> None:
        self._replaying.close()
        self.replay, self.state = None, {}
        self.stale.seek_copies()

    def warn(self, text: str) -> None:
        if text not in self._warned:
            self._warned.add(text)
            self.client.tell(warning=text)

    def fail(self, reason: str) -> NoReturn:
        """For a script that cannot catch up. That ends the run, unless another worker holds the job's state."""
        if self.is_from_disk:
            self.client.tell(failure={"exit_status": 2, "reason": reason})
            self._await_answer()
        raise UsageError(reason)

    @property
    def is_interrupted(self) -> bool:
        return self.own_nodes is not None and self.own_nodes.is_interrupted

    def wants_last_checkpoint(self) -> bool:
        """For a meeting that can take one. A Ctrl-C that comes later waits for the next such meeting."""
        self._has_last_checkpoint = self.is_interrupted
        return self._has_last_checkpoint

    def raise_if_interrupted(self) -> None:
        if self.own_nodes is not None and self.is_interrupted and (self._has_last_checkpoint or self.replay):
            self.own_nodes.is_interrupted = self._has_last_checkpoint = False
            raise KeyboardInterrupt

    def deferring_interrupts(self) -> contextlib.AbstractContextManager[None]:
        return self.own_nodes.deferring_interrupts() if self.own_nodes else contextlib.nullcontext()

    def _has_ended(self) -> bool:
        return not hasattr(self, "client") or self.client.exit_status() is not None

    def _guard_exit(self) -> None:
        show = sys.excepthook

        def show_unless_known(kind: type[BaseException], error: BaseException, trace: TracebackType | None) -> None:
            is_own = os.getpid() == self._pid and hasattr(self, "client")
            if not (is_own and isinstance(error, Error) and self._has_ended()):
                show(kind, error, trace)
            elif (
                self.own_nodes is None and "LOCKSTEP_HOST" not in os.environ
            ):  # Otherwise the scheduler's log is in view.
                print(f"error: {error}", file=sys.stderr)

        sys.excepthook = show_unless_known
        self._exits = Exits(lambda: self.job is not None and self.job.is_in_loop())
        atexit.register(self._exit)

    def _exit(self) -> None:
        if os.getpid() != self._pid or not hasattr(self, "client"):
            return
        # A prompt or a notebook keeps the last exception that it has shown.
        crash = None if hasattr(sys, "ps1") else getattr(sys, "last_value", None) or self._exits.failure()
        has_failed, self.is_exiting = False, True
        sys.stdout.flush()
        if crash is None and not self._has_ended():
            try:
                if self.job is not None:
                    self.job.close()
                if self._has_given_model:  # After a rollback it leads, but is not the leader until the next step.
                    self._note_leading()
                self.client.call("leave")
            except Exception as error:
                sys.excepthook(type(error), error, error.__traceback__)
                crash, has_failed = error, True
        if crash is not None and not self._has_ended():
            self._report(crash)
        if self.own_nodes is not None:
            self.own_nodes.await_end()
        if has_failed or (crash is None and self.client.exit_status() and not hasattr(sys, "ps1")):
            sys.stderr.flush()
            os._exit(1)

    def _report(self, crash: BaseException) -> None:
        if isinstance(crash, KeyboardInterrupt):
            self.client.tell(failure={"exit_status": 130, "reason": "interrupted by SIGINT"})
        else:
            text = "".join(traceback.format_exception_only(crash)).strip().splitlines()[0]
            if self.replay is not None and self.replay.is_whole:
                text += " (while it caught up, with the finished loops empty)"
            self.client.begin("RAISED", text[:1000].encode(errors="replace").decode())
        self._await_answer()

    def _await_answer(self) -> None:
        """A frozen scheduler has to be replaced first."""
        self.client.exit_status(self.flags["node_timeout"] + _TAKEOVER_SECONDS)
