"""SIGKILL a run inside a chosen phase, at a moment that a seed decides, and run it again.

A moment is a count of function calls, Python's and C's, so it is the same on a fast machine and on a loaded one.
"""

import json
import os
import random
import signal
import sys
from functools import partial
from pathlib import Path

from lightning.pytorch.loops import _TrainingEpochLoop

from datamodules.preparation.tasks import ShardTask
from metalm import Checkpoints
from tests.faults import runs
from tests.faults.processes import run

PHASES = {
    "tokenising": (ShardTask, "run"),
    "training": (_TrainingEpochLoop, "advance"),
    "saving": (Checkpoints, "_save"),
}


def train(folder, workers=0):
    data = partial(runs.documents, cache_dir=f"{folder}/cache", num_workers=workers)
    runs.fit(Checkpoints(every_n_steps=3), data=data, default_root_dir=folder)


def survey(folder):
    """Do the unbroken run. Returns, for each phase, the calls in each of its occurrences."""
    ending = run(partial(_survey, str(folder)))
    assert ending.code == 0, ending.output
    return json.loads(Path(folder, "calls.json").read_text())


def kill_and_rerun(folder, calls, phase, seed, workers=0):
    """Returns where the kill fell and what it left. The rerun's last checkpoint is for the caller to compare."""
    rng = random.Random(seed)
    occurrence = rng.randrange(len(calls[phase]))
    call = rng.randrange(calls[phase][occurrence])
    killed = run(partial(_die, str(folder), phase, occurrence, call, workers))
    assert killed.code == -signal.SIGKILL, killed.output
    left = sorted(path.name for place in ("cache/*.partial", "run/checkpoints/*") for path in Path(folder).glob(place))
    again = run(partial(train, str(folder), workers))
    assert again.code == 0, again.output
    assert not list(Path(folder).rglob("*.partial"))
    return f"{phase} {occurrence + 1} of {len(calls[phase])}, call {call}; left {', '.join(left) or 'nothing'}"


def final_weights(folder):
    return runs.load(runs.STEPS, f"{folder}/run")["state_dict"]


def _survey(folder):
    calls = {phase: _count_calls(phase) for phase in PHASES}
    train(folder)
    Path(folder, "calls.json").write_text(json.dumps(calls))


def _die(folder, phase, occurrence, call, workers):
    _count_calls(phase, (occurrence, call))
    train(folder, workers)


def _count_calls(phase, fatal=None):
    owner, name = PHASES[phase]
    real, counts, pid = getattr(owner, name), [], os.getpid()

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

    setattr(owner, name, counted)
    return counts
