"""This process's place in a job of collectives, and its calls that are under way. See client/c_collectives.cc."""

import contextlib
import ctypes
import functools
import itertools
import os
import sys
import threading
import traceback
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.algorithms.ddp_comm_hooks import default_hooks

from lockstep._library import Error, at_clean_exit, function
from lockstep.torch._collectives import Call

_join = function("rank_join", "ip")
_add_group = function("rank_add_group", "pupiid")
_start = function("rank_start", "pulssiipi")
_note_awaited = function("rank_note_awaited", "pul")
_drive = function("rank_drive", "pp")
_leave = function("rank_leave", "p")

_LIBRARIES = (
    *(os.path.dirname(path) + os.sep for path in (torch.__file__, os.path.dirname(__file__))),
    dist.destroy_process_group.__code__.co_filename,  # The launcher's sitecustomize wraps it.
)


def _place_of_call() -> bytes:
    frame: Any = sys._getframe(3)
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    place = b"" if frame is None else _place(frame.f_code.co_filename, frame.f_lineno)
    if (error := sys.exc_info()[1]) is None:
        return place
    # As with a barrier in a `finally`, where the exception is the cause of calls that differ.
    summary = f"{type(error).__name__}: {error}".partition("\n")[0][:200]
    return place + f" while it handles {summary}".encode(errors="replace")


@functools.lru_cache
def _place(path: str, line: int) -> bytes:
    return os.fsencode(f"{os.path.basename(path)}:{line}")


def _may_chain_calls(caller: Any) -> bool:
    """Whether `caller` of get_future is a communication hook of DDP whose callbacks may make further calls."""
    if caller is None or "get_future" not in caller.f_code.co_names:  # It is PyTorch's C++.
        return False
    frames = (frame for frame, _ in traceback.walk_stack(caller) if frame.f_globals is not vars(default_hooks))
    return any(type(value) is dist.GradBucket for frame in frames for value in frame.f_locals.values())


class Work(dist.Work):
    def __init__(self, rank: "Rank", group: int, call: Call, result: list[Tensor]) -> None:
        super().__init__()
        self.rank, self.group, self.call, self.tensors = rank, group, call, result
        self.ticket = -1
        self.is_done = self.was_waited_for = False
        self.error: Exception | None = None
        self.futures: list[torch.futures.Future[None]] = []

    def wait(self, timeout: timedelta | None = None) -> bool:
        if not self.is_done:
            self.was_waited_for = True
            self.rank.wait_for(self, timeout.total_seconds() if timeout else None)
        self._outcome()
        return True

    def get_future(self) -> "torch.futures.Future[list[Tensor]]":
        # The callbacks of a complete future run at once, so their calls have the same order on every rank. And a
        # callback that waits for a future in C++ would block the thread that has to complete it.
        if self.rank.is_driven_by_caller() or _may_chain_calls(sys._getframe().f_back):
            self.rank.wait_for(self, None)
        done: torch.futures.Future[None] = torch.futures.Future(devices=list(self.call.gpus()))
        # Only an exception in a callback makes a future fail in a way that DDP's C++ can see.
        future = done.then(self._outcome)
        self.rank.notify(self, done)
        return future

    def _outcome(self, _: object = None) -> list[Tensor]:
        if self.error is not None:
            raise self.error
        return self.tensors

    def result(self) -> list[Tensor]:
        self.wait()
        return self.tensors

    def is_completed(self) -> bool:
        """Raises for a call that has failed, or a script that polls would go on with values that were never summed."""
        is_done = self.is_done
        self._outcome()
        return is_done

    def is_success(self) -> bool:
        return self.error is None

    def exception(self) -> Exception | None:
        return self.error


class Rank:
    """A thread that waits for a call drives the library itself, which saves two switches between threads. A thread of
    this class does so whenever calls are under way and nobody else does."""

    def __init__(self, number: int) -> None:
        self.number = number
        self._pointer = ctypes.c_void_p()
        _join(number, ctypes.byref(self._pointer))
        self._lock = threading.RLock()  # Guards the fields below, and the state of each Work.
        self._has_ended = threading.Condition(self._lock)  # A call, or a thread's turn at driving.
        self._lacks_driver = threading.Condition(self._lock)
        self._open: dict[int, Work] = {}
        self._tickets = itertools.count()
        self._driver: int | None = None
        self._failure: Error | None = None
        self._is_leaving = False
        # A program of several threads can make a call while it waits for another.
        self._has_one_thread = True
        self._thread = threading.Thread(target=self._drive_for_others, name="lockstep", daemon=True)
        self._thread.start()
        self._quieten_failure()
        at_clean_exit(self._leave)

    def add_group(self, group: int, ranks: list[int], member: int, timeout: timedelta) -> None:
        listed = (ctypes.c_int * len(ranks))(*ranks)
        _add_group(self._pointer, group, listed, len(ranks), member, timeout.total_seconds())

    def start(self, group: int, call: Call, result: list[Tensor], waits: bool) -> Work:
        for earlier in list(self._open.values()):
            if call.must_follow(earlier.call):
                earlier.wait()
        work = Work(self, group, call, result)
        described = (call.what.encode(), _place_of_call(), *call.combination, call.addresses(), len(call.stretches))
        with self._lock:
            if self._failure is not None:
                raise self._failure
            work.ticket = next(self._tickets)
            self._open[work.ticket] = work
            try:
                _start(self._pointer, group, work.ticket, *described)
            except Error:
                del self._open[work.ticket]
                raise
            if not waits:
                self._lacks_driver.notify()
        if waits:
            work.wait()
        return work

    def notify(self, work: Work, done: "torch.futures.Future[None]") -> None:
        with self._lock:
            is_done = work.is_done
            work.futures.append(done)
        if is_done:
            done.set_result(None)
        elif torch._C._current_graph_task_id() >= 0:
            # DDP waits for its futures in C++, at the end of the backward pass and after this callback.
            engine: Any = torch.autograd.Variable._execution_engine
            engine.queue_callback(lambda: self._note_awaited(work))

    def _note_awaited(self, work: Work) -> None:
        if self._has_one_thread:
            _note_awaited(self._pointer, work.group, work.ticket)

    def is_driven_by_caller(self) -> bool:
        """Then the caller is a future's callback."""
        return self._driver == threading.get_ident()

    def wait_for(self, work: Work, seconds: float | None) -> None:
        """The scheduler has the deadline of a wait without `seconds`."""
        if seconds is not None and not self.is_driven_by_caller():
            with self._lock:
                if not self._has_ended.wait_for(lambda: work.is_done, seconds):
                    raise Error(f"{work.call.what} is not complete after {seconds:g} s")
            return
        me = threading.get_ident()
        if me == threading.main_thread().ident:
            self._note_awaited(work)
        elif me != self._thread.ident and torch._C._current_graph_task_id() < 0:
            self._has_one_thread = False
        if self._driver == me:
            while not work.is_done:
                self._finish_one()
            return
        try:
            with self._lock:
                while self._driver is not None and not work.is_done:
                    self._has_ended.wait()
                if not work.is_done:
                    self._driver = me
            while not work.is_done:
                self._finish_one()
        finally:
            self._stop_driving(me)

    def _stop_driving(self, me: int) -> None:
        with self._lock:
            if self._driver == me:
                self._driver = None
            if self._open and self._driver is None:
                self._has_ended.notify_all()
                self._lacks_driver.notify()

    def _drive_for_others(self) -> None:
        while True:
            with self._lock:
                self._lacks_driver.wait_for(lambda: self._is_leaving or (self._open and self._driver is None))
                if self._is_leaving:
                    return
                self._driver = threading.get_ident()
            while self._open and not self._is_leaving:
                self._finish_one()
            self._stop_driving(threading.get_ident())

    def _finish_one(self) -> None:
        ticket = ctypes.c_int64(-1)
        try:
            _drive(self._pointer, ctypes.byref(ticket))
        except Error as error:
            with self._lock:
                self._failure, failed = error, list(self._open.values())
            for work in failed:
                self._finish(work, error)
        finally:  # A signal's exception may come just as the library returns.
            if ticket.value >= 0:
                self._finish(self._open[ticket.value], None)

    def _finish(self, work: Work, error: Exception | None) -> None:
        if error is None:
            try:
                work.call.deliver()
            except RuntimeError as cause:
                error = cause
        with self._lock:
            work.error, work.is_done, futures = error, True, list(work.futures)
            self._open.pop(work.ticket, None)
            self._has_ended.notify_all()
        for future in futures:
            future.set_result(None)

    def _quieten_failure(self) -> None:
        """The scheduler's log gives the cause once, which a traceback from every rank would bury."""
        show = sys.excepthook

        def show_unless_known(_kind: type[BaseException], error: BaseException, _trace: Any) -> None:
            own: BaseException | None = error
            while own and self._failure and str(self._failure) in str(own) and "LOCKSTEP_HOST" in os.environ:
                own = own.__context__
            if own is not None:
                show(type(own), own, own.__traceback__)

        sys.excepthook = show_unless_known

    def _leave(self) -> None:
        """A program that has given up waiting for a call just goes, as after os._exit."""
        has_given_up = any(work.was_waited_for for work in list(self._open.values()))
        while not has_given_up and (works := list(self._open.values())):
            with contextlib.suppress(RuntimeError):
                works[0].wait()
        with self._lock:
            self._is_leaving = True
            self._lacks_driver.notify()
        self._thread.join(10)
        if not has_given_up:
            _leave(self._pointer)
