import signal
from functools import partial

import lightning as L
import pytest

import metalm
from tests import tiny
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


def signalled_on_the_second_rank(model, loop):
    batches = []

    class Signal(L.Callback):
        def on_predict_batch_start(self, trainer, *_):
            batches.append(loop)
            if trainer.global_rank == 1 and len(batches) == 2:
                signal.raise_signal(signal.SIGTERM)

        on_validation_batch_start = on_predict_batch_start

    trainer = metalm.Trainer(accelerator="cpu", devices=2, strategy="fsdp", logger=False, callbacks=[Signal()])
    documents = tiny.records(20)
    with pytest.raises(SystemExit) as ending:
        if loop == "predict":
            items = [{"query": document["text"][:60], "answer": "ferry"} for document in documents]
            metalm.evaluate(model, {"quiz": items}, seq_len=32, batch_tokens=32, trainer=trainer)
        else:
            data = metalm.MetadataDataModule(validation=documents, seq_len=32, batch_size=1)
            trainer.validate(metalm.CausalLM(model), data)
    return [ending.value.code, len(batches)]


@needs_fsdp
def test_a_signal_to_one_sharded_rank_stops_both_after_the_same_batch(gpt2, tmp_path):
    jobs = {loop: partial(signalled_on_the_second_rank, model=gpt2, loop=loop) for loop in ("validate", "predict")}
    assert run_jobs(tmp_path, jobs) == {loop: [[143, 2], [0, 2]] for loop in jobs}


def test_the_simulated_mlu_gives_the_losses_of_the_cpu(gpt2, tmp_path):
    jobs = {"mlu": partial(losses, model=gpt2, trainer={"accelerator": "mlu", "devices": 1})}
    (found,) = run_jobs(tmp_path, jobs, environment=simulator_environment())["mlu"]
    assert found == pytest.approx(losses(gpt2, {"accelerator": "cpu"}), rel=1e-5)
