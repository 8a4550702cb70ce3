"""An evaluation to repeat on other devices."""

import lightning as L

import metalm
from tests import tiny

QUIET = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}


def items(count):
    records = tiny.records(count, max_words=8)
    return [
        {"query": record["text"], "choices": [record["title"], "salt marsh", "ledger"][: 1 + number % 3], "gold": 0}
        for number, record in enumerate(records)
    ]


def losses(model, trainer, count=30):
    """Of each item, in several batches with trees and without."""
    trainer = metalm.Trainer(**QUIET | trainer)
    report = metalm.evaluate(model, {"quiz": items(count)}, batch_tokens=128, trainer=trainer)
    documents = metalm.score(model, tiny.records(6), {"title": "salt"}, batch_tokens=128, trainer=trainer)
    return [*documents["nll"].tolist(), *report.items["nll"].tolist(), report.data["tasks"]["quiz"]["accuracy"]]


class _Places(L.Callback):
    def __init__(self):
        self.seen = []

    def teardown(self, trainer, module, stage):
        self.seen.append(module.device.type)


def two_tasks(model, trainer):
    """The losses, and where the weights were after each task and at the end."""
    module = metalm.CausalLM(model)
    places = _Places()
    trainer = metalm.Trainer(**QUIET | trainer, callbacks=[places])
    report = metalm.evaluate(module, {"one": items(5), "two": items(9)}, trainer=trainer)
    return report.items["nll"].tolist(), [*places.seen, module.device.type]
