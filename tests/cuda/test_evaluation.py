from functools import partial

import pytest

from tests.cuda.simulation import simulator_environment
from tests.distributed.processes import run_jobs
from tests.metalm.evaluation.devices import two_tasks

pytestmark = pytest.mark.slow


def test_the_weights_stay_on_the_gpu_between_tasks(gpt2, tmp_path):
    jobs = {"gpu": partial(two_tasks, model=gpt2, trainer={"accelerator": "gpu", "devices": 1})}
    ((losses, places),) = run_jobs(tmp_path, jobs, environment=simulator_environment())["gpu"]
    assert places == ["cuda", "cuda", "cpu"]
    assert losses == pytest.approx(two_tasks(gpt2, {"accelerator": "cpu"})[0], rel=1e-4)
