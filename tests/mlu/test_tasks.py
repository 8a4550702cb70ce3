"""Masked LM, text to text and classification on the simulated MLU, against the CPU."""

import contextlib
from functools import partial

import pytest

from tests import tiny_tasks
from tests.distributed.fits import fit
from tests.distributed.processes import run_jobs
from tests.mlu.simulation import simulator_environment

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(scope="module")
def arguments(folder):
    return {task: tiny_tasks.arguments(folder, task) for task in tiny_tasks.TASKS}


@pytest.fixture(scope="module")
def ran(folder, arguments):
    jobs = {task: partial(fit, **own, trainer={"accelerator": "mlu", "devices": 1}) for task, own in arguments.items()}
    return run_jobs(folder, jobs, environment=simulator_environment())


@pytest.mark.parametrize("task", list(tiny_tasks.TASKS))
def test_a_fit_on_an_mlu_matches_the_cpu(folder, arguments, ran, task):
    [result] = ran[task]
    assert result["device"] == "mlu:0"
    with contextlib.chdir(folder):
        tiny_tasks.assert_same_fit(result, fit(**arguments[task], trainer={"accelerator": "cpu"}))
