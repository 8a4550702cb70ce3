"""SIGKILL a job at seeded moments, run it again, and compare what it leaves with an unbroken job's, bit for bit.

    python -m benchmarks.kill_and_resume

The jobs are the tests' tiny ones: a plain run, a mixture in two stages, two ranks that save shards, and an experiment
with a branched arm. The kills take turns over every phase of every job, and every other round has data workers. Start
it from a clone's root.
"""

import argparse
import contextlib
import os
import shutil
import sys
import tempfile

os.environ.setdefault("OMP_NUM_THREADS", "1")

from tests.faults import kills
from tests.faults.jobs import JOBS


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--seed", type=int, default=0, help="The first kill's. Each further kill adds 1.")
    parser.add_argument("--only", nargs="+", choices=JOBS, default=list(JOBS))
    options = parser.parse_args()
    places = [(job, phase) for job in options.only for phase in JOBS[job].phases]
    same = 0
    with tempfile.TemporaryDirectory() as root, contextlib.chdir(root):
        calls = {job: kills.survey(job, job) for job in options.only}
        for seed in range(options.seed, options.seed + options.kills):
            turn, index = divmod(seed, len(places))
            job, phase = places[index]
            try:
                place = kills.kill_and_rerun(job, "killed", calls[job], phase, seed, workers=turn % 2)
                kills.assert_same_outcome("killed", job)
            except AssertionError as error:
                print(f"{seed:>3}  DIFFERENT  {job}, {phase}: {error}", flush=True)
            else:
                same += 1
                print(f"{seed:>3}  same  {place}", flush=True)
            shutil.rmtree("killed")
    print(f"{same} of {options.kills} reruns ended with the unbroken result.")
    sys.exit(same < options.kills)


if __name__ == "__main__":
    main()
