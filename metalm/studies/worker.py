"""The process of one run of a parallel experiment."""

import json
import os
import signal
import sys
import threading
from pathlib import Path

from datamodules.errors import MetalmError
from metalm.endings import as_a_command
from metalm.studies.arms import Arms
from metalm.studies.study import Study


def main() -> None:
    with as_a_command():
        threading.Thread(target=_stop_with_the_parent, daemon=True).start()
        job = json.loads(Path(sys.argv[1]).read_text())
        study = Study(Arms(job["arguments"]))
        run = study.runs[job["arm"], job["seed"]]
        if run.identity.digest != job["identity"]:
            raise MetalmError(
                "This process finds other data or settings than the one that started the experiment. "
                "Leave the config and the data as they are while it runs."
            )
        study.complete(run)


def _stop_with_the_parent() -> None:
    """The parent never writes, so the read ends when it closes the pipe or dies. SIGTERM saves a checkpoint."""
    os.read(sys.stdin.fileno(), 1)
    os.kill(os.getpid(), signal.SIGTERM)


if __name__ == "__main__":
    main()
