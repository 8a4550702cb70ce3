"""Real processes, forked from one that has done the slow imports and nothing else."""

import contextlib
import multiprocessing
import os
import signal
import socket
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(
    [
        "metalm.trainer",
        "metalm.cli.runs",
        "metalm.accelerators.fsdp",
        "lightning_modules.causal_lm",
        "datamodules.tasks.causal",
        "transformers.models.gpt2.modeling_gpt2",
        "torch.utils.tensorboard",
        "torch._dynamo",
    ]
)
_PATIENCE = 240  # Seconds, for a run of two. Only a hang takes this long.


@dataclass
class Ending:
    code: int  # Minus the signal, if one killed it.
    output: str


class Child:
    """Runs `job()` in the current folder, in a process group of its own."""

    def __init__(self, job, environment=None):
        handle, self._log = tempfile.mkstemp(".log", dir=os.getcwd())
        os.close(handle)
        self._process = _CONTEXT.Process(target=_main, args=(job, self._log, os.environ | (environment or {})))
        self._process.start()
        self.pid = self._process.pid

    def wait(self):
        self._process.join(_PATIENCE)
        code = self._process.exitcode
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, signal.SIGKILL)  # Its workers, or itself if it hangs.
        output = Path(self._log).read_text()
        assert code is not None, f"The process hung.\n{output}"
        return Ending(code, output)


def run(job):
    return Child(job).wait()


def run_ranks(*jobs):
    """One job for each rank, as a launcher would start them."""
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(listener.getsockname()[1])}
    shared["GLOO_SOCKET_IFNAME"] = "lo0" if sys.platform == "darwin" else "lo"
    children = [Child(job, shared | {"LOCAL_RANK": str(rank)}) for rank, job in enumerate(jobs)]
    with contextlib.ExitStack() as stack:
        endings = []
        for child in reversed(children):  # Each is waited for, even if one hangs.
            stack.callback(lambda child=child: endings.append(child.wait()))
    return endings


def _main(job, log, environment):
    from lightning.pytorch.utilities import rank_zero_only

    from metalm import MetalmError

    os.setsid()
    os.environ.update(environment)
    rank_zero_only.rank = int(os.environ.get("LOCAL_RANK", 0))  # Lightning read it on import.
    multiprocessing.set_start_method("fork", force=True)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with open(log, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    try:
        job()
    except MetalmError as error:
        print(f"metalm: {error}")
        sys.exit(2)
