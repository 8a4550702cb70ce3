"""One rank's batches of a run. Steps are planned in this process, and workers, if any, only collate."""

import collections
import itertools
import multiprocessing
import os
import signal
import threading
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch.utils.data import DataLoader

from datamodules.batching.collation import Objective
from datamodules.batching.packing import Cursor, Step, StepRows
from datamodules.batching.run import RunPlan
from datamodules.errors import MetalmError
from datamodules.store.examples import Rows
from datamodules.store.executors import signals_blocked

# Lightning may fetch a batch before it has finished with the one before.
_CURSORS_KEPT = 4


@dataclass(frozen=True, kw_only=True)
class Placement:
    rank: int = 0
    ranks: int = 1
    workers: int = 0
    pin_for: str = ""  # The type of device to pin batches for, if any.


class _Request(NamedTuple):
    """One of `parts` equal slices of a step."""

    rows: StepRows
    stage: int
    part: int
    parts: int


class _LoadedStep(NamedTuple):
    """What the accumulated batches of one step share."""

    planned: StepRows
    rows: Rows
    targets: int


class _Collator:
    """Makes the batch for a request. It is indexed, so that a DataLoader can use it as a data set."""

    def __init__(self, objectives: Sequence[Objective]) -> None:
        self._objectives = objectives
        self._latest: _LoadedStep | None = None

    def __getitem__(self, request: _Request) -> Any:
        objective = self._objectives[request.stage]
        if self._latest is None or self._latest.planned is not request.rows:
            examples = objective.assembler.table.take(request.rows.indices, request.rows.epochs)
            rows = Rows(examples, request.rows.sizes)
            self._latest = _LoadedStep(request.rows, rows, objective.target_count(examples))
        step = self._latest
        batch_rows = len(step.rows.sizes) // request.parts
        batch = step.rows.part(request.part * batch_rows, (request.part + 1) * batch_rows)
        return objective.collate(batch, request.rows.shape, step.targets)


class Loader:
    """The rest of one epoch, from `start`. There is an objective for each stage.

    It is not a DataLoader, so that Lightning adds no sampler: its distributed one would repeat examples.
    """

    def __init__(self, run: RunPlan, objectives: Sequence[Objective], placement: Placement, start: Cursor) -> None:
        self.run = run
        self.start = start
        self._objectives = objectives
        self.placement = placement
        self._cursors = collections.deque([start], _CURSORS_KEPT)

    @property
    def accumulation(self) -> int:
        return self.run.settings.accumulated(self.start.epoch)

    @property
    def cursor(self) -> Cursor:
        """The cursor after the step that the latest batch belongs to."""
        return self._cursors[-1]

    @property
    def has_begun(self) -> bool:
        return self.cursor is not self.start

    def cursor_after(self, steps: int) -> Cursor | None:
        """The cursor after so many steps of the run, if it is the start or one of the few that are kept."""
        return next((cursor for cursor in (self.start, *self._cursors) if cursor.steps == steps), None)

    def __len__(self) -> int:
        """The batches of the whole epoch, also if it is resumed part of the way through."""
        return self.run.planned_steps(self.start.epoch) * self.accumulation

    def __getitem__(self, index: int) -> Any:
        step, part = divmod(index, self.accumulation)
        skipped = step - self.start.step
        planned = None
        if skipped >= 0:
            planned = next(itertools.islice(self._steps(), skipped, None), None)
        if planned is None:
            raise IndexError(f"This loader has no batch {index}.")
        return self.batch(planned, part)

    def batch(self, step: Step, part: int = 0) -> Any:
        """This rank's share of one of the step's accumulated batches."""
        return _Collator(self._objectives)[self._request(step, part)]

    def __iter__(self) -> Iterator[Any]:
        planned: collections.deque[Cursor] = collections.deque()

        def requests() -> Iterator[_Request]:
            for step in self._steps():
                for part in range(self.accumulation):
                    planned.append(step.after)
                    yield self._request(step, part)

        collator = _Collator(self._objectives)
        workers = self.placement.workers
        pin_for = self.placement.pin_for
        batches: Iterator[Any] = map(collator.__getitem__, requests())
        if workers or pin_for:
            batches = made_by_workers(collator, requests(), workers, pin_for)
        for batch in batches:
            after = planned.popleft()
            if after is not self.cursor:
                self._cursors.append(after)
            yield batch

    def _steps(self) -> Iterator[Step]:
        return self.run.steps(self.start)

    def _request(self, step: Step, part: int) -> _Request:
        ranks = self.placement.ranks
        return _Request(step.rows, step.stage, part * ranks + self.placement.rank, self.accumulation * ranks)

    # Having these tells Lightning that an epoch can be resumed. The data module keeps the position.
    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass


class EpochLoader(Loader):
    """For a loop without a Trainer: each pass that is begun is the next epoch, until the run reaches a limit."""

    def set_epoch(self, epoch: int) -> None:
        """Make the next pass this epoch."""
        self.seek(self.run.cursor_at(epoch))

    def seek(self, cursor: Cursor) -> None:
        self.start = cursor
        self._cursors.append(cursor)

    def __len__(self) -> int:
        """The batches of the pass that is under way, or else of the next, without regard to the run's limits."""
        epoch = self.cursor.epoch
        return self.run.planned_steps(epoch) * self.run.settings.accumulated(epoch)

    def __iter__(self) -> Iterator[Any]:
        if self.has_begun:
            self.seek(self.run.start_of_epoch(self.cursor, self.start.epoch + 1))
        yield from super().__iter__()

    def _steps(self) -> Iterator[Step]:
        before = self.start
        for step in super()._steps():
            if self.run.settings.ends_at(before):
                return
            yield step
            before = step.after


def made_by_workers(maker: Any, requests: Iterable[Any], workers: int, pin_for: str) -> Iterator[Any]:
    """`maker[request]` for each request, in order. `pin_for` is the type of device to pin them for, if any."""
    batches: DataLoader[Any] = DataLoader(
        maker,
        batch_size=None,
        sampler=requests,
        collate_fn=_unchanged,
        num_workers=workers,
        pin_memory=bool(pin_for),
        # torch 2.6 pins only for CUDA unless it is told, and later ones warn if they are.
        pin_memory_device=pin_for if torch.__version__ < "2.7" else "",
        worker_init_fn=_leave_signals_to_the_parent,
        generator=torch.Generator(),  # Otherwise each epoch takes a number from the stream that dropout uses.
    )
    try:
        yield from _start(batches) if workers else batches
    except MetalmError as error:
        # torch puts the worker's traceback before the message.
        raise MetalmError(str(error).rpartition("MetalmError: ")[2].strip()) from None
    except (ConnectionError, EOFError) as error:
        # Fetching a batch's memory from a worker that has just died, before torch has noticed.
        raise RuntimeError("DataLoader worker stopped answering.") from error


def _unchanged(batch: Any) -> Any:
    return batch


def _start(batches: DataLoader[Any]) -> Iterator[Any]:
    with signals_blocked(signal.SIGINT, signal.SIGTERM, signal.SIGUSR1):
        return iter(batches)


def _leave_signals_to_the_parent(worker: int) -> None:
    # Ctrl-C and a scheduler's SIGTERM reach a whole job, and the parent needs its workers until it has saved.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    if hasattr(signal, "sigwaitinfo"):
        threading.Thread(target=_end_when_the_parent_says, daemon=True).start()
    else:  # macOS cannot tell who sent a signal.
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGTERM})


def _end_when_the_parent_says() -> None:
    parent = multiprocessing.parent_process()
    while parent is not None and signal.sigwaitinfo({signal.SIGTERM}).si_pid != parent.pid:
        pass
    os._exit(0)
