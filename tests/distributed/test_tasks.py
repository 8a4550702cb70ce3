"""Masked LM, text to text and classification on two CPU ranks, against one."""

import contextlib
from functools import partial

import pytest

import metalm
from tests import tiny_tasks
from tests.distributed.fits import QUIET, fit
from tests.distributed.processes import needs_fsdp, run_jobs

pytestmark = [needs_fsdp, pytest.mark.slow]
ONE, TWO = {"accelerator": "cpu"}, {"accelerator": "cpu", "devices": 2}
CASES = [*tiny_tasks.TASKS, "regression"]


def arguments(folder, case, batch_size):
    (folder / case).mkdir(exist_ok=True)
    if case != "regression":
        return tiny_tasks.arguments(folder / case, case, batch_size=batch_size)
    return tiny_tasks.arguments(
        folder / case, "classification", batch_size=batch_size, label_field="score", regression=True
    )


def fit_and_compare(task, model, data, trainer):
    module, data = tiny_tasks.build(task, model, data | {"metadata": {"keys": ["source"]}})
    metalm.Trainer(max_steps=2, **QUIET | trainer).fit(module, data)
    return {name: figures["loss"] for name, figures in metalm.compare(module, data).data["conditions"].items()}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("tasks")


@pytest.fixture(scope="module")
def ran(folder):
    halves = {case: arguments(folder, case, 2) for case in CASES}
    jobs = {f"ddp_{case}": partial(fit, **halves[case], trainer=TWO) for case in CASES}
    for task in tiny_tasks.TASKS:
        jobs[f"predict_{task}"] = partial(tiny_tasks.predict, **halves[task], trainer=TWO)
        jobs[f"fsdp_{task}"] = partial(fit, **halves[task], trainer=TWO | {"strategy": "fsdp"})
    for strategy in ("ddp", "fsdp"):
        jobs[f"compare_{strategy}"] = partial(
            fit_and_compare, **halves["masked_lm"], trainer=TWO | {"strategy": strategy}
        )
    return run_jobs(folder, jobs)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_train_and_score_as_one_does(folder, ran, case):
    with contextlib.chdir(folder):
        reference = fit(**arguments(folder, case, 4), trainer=ONE)
    for name in {f"ddp_{case}", f"fsdp_{case}"} & set(ran):
        first, second = ran[name]
        tiny_tasks.assert_same_fit(first, reference)
        assert first["metrics"] == second["metrics"]
        assert sorted(first["validated"] + second["validated"]) == sorted(reference["validated"])


@pytest.mark.parametrize("task", list(tiny_tasks.TASKS))
def test_two_ranks_predict_each_input_once_and_in_order(folder, ran, task):
    expected = tiny_tasks.predict(**arguments(folder, task, 1), trainer=ONE)
    assert len(expected) == 9
    for outputs in ran[f"predict_{task}"]:
        tiny_tasks.assert_same_outputs(outputs, expected)


def test_a_comparison_after_a_fit_on_two_ranks_equals_that_on_one(folder, ran):
    expected = pytest.approx(fit_and_compare(**arguments(folder, "masked_lm", 4), trainer=ONE), abs=1e-4)
    assert [*ran["compare_ddp"], *ran["compare_fsdp"]] == [expected] * 4
