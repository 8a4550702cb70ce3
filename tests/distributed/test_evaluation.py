from functools import partial

import pytest

from tests.distributed.processes import needs_fsdp, run_jobs
from tests.metalm.evaluation.devices import losses
from tests.mlu.simulation import simulator_environment

pytestmark = pytest.mark.slow


@needs_fsdp
def test_each_of_two_ranks_gets_the_losses_of_one(gpt2, tmp_path):
    two = {"accelerator": "cpu", "devices": 2}
    cases = {f"{strategy}_{count}": (strategy, count) for strategy in ("ddp", "fsdp") for count in (1, 30)}
    jobs = {
        name: partial(losses, model=gpt2, trainer=two | {"strategy": strategy}, count=count)
        for name, (strategy, count) in cases.items()
    }
    for name, ranks in run_jobs(tmp_path, jobs).items():
        expected = losses(gpt2, {"accelerator": "cpu"}, count=cases[name][1])
        assert ranks == [pytest.approx(expected, rel=1e-5)] * 2


def test_the_simulated_mlu_gives_the_losses_of_the_cpu(gpt2, tmp_path):
    jobs = {"mlu": partial(losses, model=gpt2, trainer={"accelerator": "mlu", "devices": 1})}
    (found,) = run_jobs(tmp_path, jobs, environment=simulator_environment())["mlu"]
    assert found == pytest.approx(losses(gpt2, {"accelerator": "cpu"}), rel=1e-5)
