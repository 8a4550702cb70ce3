"""SIGKILL a job inside a chosen phase, at a moment that a seed decides, and run it again.

A moment is a count of function calls, Python's and C's, so it is the same on a fast machine and on a loaded one.
"""

import json
import os
import random
import signal
import sys
from functools import partial
from pathlib import Path

import torch

from tests.faults.jobs import JOBS, outcome
from tests.faults.processes import run, run_ranks


def survey(name, folder):
    """Do the unbroken job. Returns, for each phase, the calls in each of its occurrences on the first rank."""
    _assert_finished(_launch(name, folder, partial(_survey, name)))
    return json.loads(Path(folder, "calls.json").read_text())


def kill_and_rerun(name, folder, calls, phase, seed, workers=0):
    """Returns where the kill fell. It is the first rank that dies, and any other must end by itself."""
    rng = random.Random(seed)
    occurrence = rng.randrange(len(calls[phase]))
    call = rng.randrange(calls[phase][occurrence])
    killed, *_ = _launch(name, folder, partial(_count_calls, name, phase, (occurrence, call)), workers)
    assert killed.code == -signal.SIGKILL, killed.output
    _assert_finished(_launch(name, folder, None, workers))
    assert not list(Path(folder).rglob("*.partial"))
    return f"{name}, {phase} {occurrence + 1} of {len(calls[phase])}, call {call}"


def assert_same_outcome(folder, unbroken):
    weights, tables = outcome(folder)
    expected_weights, expected_tables = outcome(unbroken)
    assert expected_weights
    torch.testing.assert_close(weights, expected_weights, rtol=0, atol=0)
    assert tables == expected_tables


def _launch(name, folder, watch, workers=0):
    """`watch` is called on the first rank, before the job."""
    Path(folder).mkdir(exist_ok=True)
    job = partial(_run_in, os.path.abspath(folder), name, workers)
    if JOBS[name].ranks == 1:
        return [run(partial(job, watch))]
    return run_ranks(partial(job, watch), partial(job, None))


def _assert_finished(endings):
    assert all(ending.code == 0 for ending in endings), [ending.output for ending in endings]


def _run_in(folder, name, workers, watch):
    os.chdir(folder)
    calls = watch and watch()
    JOBS[name].run(workers)
    if watch:
        Path("calls.json").write_text(json.dumps(calls))


def _survey(name):
    return {phase: _count_calls(name, phase) for phase in JOBS[name].phases}


def _count_calls(name, phase, fatal=None):
    owner, function = JOBS[name].phases[phase]
    real, counts, pid = getattr(owner, function), [], os.getpid()

    def count(frame, event, argument):
        if event in ("call", "c_call") and os.getpid() == pid:
            if (len(counts) - 1, counts[-1]) == fatal:
                os.kill(pid, signal.SIGKILL)
            counts[-1] += 1

    def counted(*arguments):
        counts.append(0)
        doomed, outer = fatal is not None and fatal[0] == len(counts) - 1, sys.getprofile()
        sys.setprofile(count if fatal is None or doomed else None)
        try:
            return real(*arguments)
        finally:
            sys.setprofile(outer)
            if doomed:  # This time it made fewer calls than the survey's.
                os.kill(pid, signal.SIGKILL)

    setattr(owner, function, counted)
    return counts
