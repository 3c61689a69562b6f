"""Turns the slices that the scheduler's plan names into batches."""

import itertools
import random
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch.utils.data import (
    DataLoader,
    Dataset,
    DistributedSampler,
    IterableDataset,
    RandomSampler,
    SequentialSampler,
    TensorDataset,
    default_collate,
)

from lockstep._library import Error, UsageError
from lockstep.torch._client import Work

Collate = Callable[[list[Any]], Any]


def seed_generators(seed: int) -> None:
    torch.default_generator.manual_seed(seed)
    if torch.cuda.is_initialized():
        torch.cuda.manual_seed_all(seed)


def seed_for_reading(seed: int) -> None:
    """Augmentation draws from any of these."""
    torch.default_generator.manual_seed(seed ^ 1)
    random.seed(seed)
    np.random.seed(seed % 2**32)


class _Slices(Dataset[Any]):
    """A data set whose items are whole slices, so that any process reads the same."""

    def __init__(self, dataset: Any, collate: Collate | None) -> None:
        self._dataset, self._collate = dataset, collate
        self.shift = 0  # Sample i of the plan is sample i + shift, round the end.

    def __getitem__(self, work: Work) -> Any:
        samples = (np.array(work.samples) + self.shift) % len(self._dataset)
        if type(self._dataset) is TensorDataset and self._collate in (None, default_collate):
            return [
                tensor.index_select(0, torch.from_numpy(samples).to(tensor.device)) for tensor in self._dataset.tensors
            ]
        seed_for_reading(work.seed)
        if getattr(self._dataset, "__getitems__", None):
            items = self._dataset.__getitems__(samples.tolist())
        else:
            items = [self._dataset[sample] for sample in samples.tolist()]
        return (self._collate or default_collate)(items)


def _unchanged(batch: Any) -> Any:
    return batch


class IndexedSource:
    """A data set with a length. With `num_workers`, processes read ahead for as long as the plan holds."""

    def __init__(
        self, dataset: Any, collate: Collate | None, num_workers: int, after: Callable[[Work], Work | None]
    ) -> None:
        self.size = len(dataset)
        self._slices, self._num_workers, self._after = _Slices(dataset, collate), num_workers, after
        self._ahead: Iterator[Any] = iter(())
        self._expected: deque[Work] = deque()

    def drop_last(self, batch: int, draw: int) -> None:
        """Leaves out what would make a short step: a run of samples whose place `draw` decides."""
        self._slices.shift = draw % max(1, self.size)
        self.size -= self.size % batch

    def read(self, work: Work, rank_share: int) -> tuple[Any, int]:
        if self._num_workers == 0:
            return self._slices[work], len(work.samples)
        if not self._expected or self._expected[0] != work:
            self._expected = deque()
            options: dict[str, Any] = {"batch_size": None, "num_workers": self._num_workers, "collate_fn": _unchanged}
            self._ahead = iter(
                DataLoader(self._slices, sampler=_Upcoming(work, self._after, self._expected), **options)
            )
        batch = next(self._ahead)
        self._expected.popleft()
        return batch, len(work.samples)


class _Upcoming:
    def __init__(self, first: Work, after: Callable[[Work], Work | None], given: deque[Work]) -> None:
        self._first, self._after, self._given = first, after, given

    def __iter__(self) -> Iterator[Work]:
        work: Work | None = self._first
        while work is not None:
            self._given.append(work)
            yield work
            work = self._after(work)


def _batch_size(batch: Any) -> int:
    if isinstance(batch, torch.Tensor | np.ndarray) and batch.ndim > 0:
        return len(batch)
    parts = batch.values() if isinstance(batch, Mapping) else batch if isinstance(batch, list | tuple) else ()
    for part in parts:
        if size := _batch_size(part):
            return size
    return 0


class StreamSource:
    """This worker's own iterable. It keeps the last batches for a step that is redone, and else starts again."""

    size = -1
    _KEPT = 3

    def __init__(self, iterable: Iterable[Any], collate: Collate | None, is_batched: bool, seed: int) -> None:
        self._iterable, self._collate, self._is_batched, self._seed = iterable, collate, is_batched, seed
        self._iterator: Iterator[Any] | None = None
        self._recent: dict[int, tuple[Any, int]] = {}
        self._drops_last = False
        self._next = 0

    def drop_last(self, batch: int, draw: int) -> None:
        self._drops_last = True

    def read(self, work: Work, rank_share: int) -> tuple[Any, int]:
        if self._iterator is None or (work.index < self._next and work.index not in self._recent):
            if self._iterator is self._iterable:
                raise Error(
                    "the job has gone back, and an iterator cannot; hand over something that can be iterated again"
                )
            seed_for_reading(self._seed)
            self._iterator, self._next = iter(self._iterable), 0
        while self._next <= work.index:
            seed_for_reading((self._seed + self._next + 1) % 2**64)
            items = list(itertools.islice(self._iterator, 1 if self._is_batched else rank_share))
            is_short = self._drops_last and not self._is_batched and len(items) < rank_share
            self._recent[self._next] = self._batch_of([] if is_short else items)
            self._recent.pop(self._next - self._KEPT, None)
            self._next += 1
        return self._recent[work.index]

    def _batch_of(self, items: list[Any]) -> tuple[Any, int]:
        if not items:
            return None, 0
        if not self._is_batched:
            return (self._collate or default_collate)(items), len(items)
        if _batch_size(items[0]) == 0:
            raise UsageError("a batch must hold a tensor or an array whose first axis counts its samples")
        return items[0], _batch_size(items[0])


Source = IndexedSource | StreamSource


def source_of(
    data: Any, collate: Collate | None, num_workers: int, batched: bool, seed: int, after: Callable[[Work], Work | None]
) -> Source:
    if isinstance(data, DataLoader):
        if isinstance(data.dataset, IterableDataset):
            return StreamSource(data, collate, data.batch_size is not None or batched, seed)
        if not isinstance(data.sampler, RandomSampler | SequentialSampler | DistributedSampler):
            raise UsageError(
                f"the plan chooses the samples, so a {type(data.sampler).__name__} would be ignored; hand over a Subset"
            )
        # Its sampler and its batch size would give every worker the same samples.
        return IndexedSource(data.dataset, collate or data.collate_fn, num_workers or data.num_workers, after)
    if (
        hasattr(data, "__getitem__")
        and hasattr(data, "__len__")
        and not isinstance(data, IterableDataset)
        and not batched
    ):
        return IndexedSource(data, collate, num_workers, after)
    if not isinstance(data, Iterable):
        raise UsageError(f"expected a data set or an iterable, not {type(data).__name__}")
    return StreamSource(data, collate, batched, seed)
