"""How `v1` was made: `python -m tests.release.record FOLDER`, with this folder copied into commit 7f53269.

The fixtures stand for users' files. Never make them again with later code.
"""

import contextlib
import io
import json
import os
import re
import shutil
import sys
from pathlib import Path

import lightning as L
import yaml

import metalm
from metalm.cli.main import main
from tests import tiny, tiny_tasks
from tests.batches import span, tagged_records
from tests.release import cases

COMMANDS = "demo fit validate test predict inspect compare experiment generate export annotate doctor"
MEMBERS = {
    "CausalLM MaskedLM Seq2SeqLM SequenceClassifier": "export load_from_checkpoint",
    "MetadataDataModule MaskedLMDataModule TextToTextDataModule ClassificationDataModule": "preview show",
    "MetadataConfig": "from_bsmetadata to_dict from_dict",
    "MetadataFormat": "label value tags",
    "Trainer": "fit save_checkpoint",
}


class Stopped(Exception):
    pass


class Stop(L.Callback):
    def on_train_batch_start(self, trainer, *_):
        if trainer.global_step == cases.STOP_AT:
            raise Stopped


def write(path, content):
    Path(path).write_text(json.dumps(content, separators=(",", ":")) + "\n")


def inputs():
    tiny.write_jsonl(Path("documents.jsonl"), tagged_records(24))
    tiny.write_jsonl(Path("examples.jsonl"), tiny_tasks.examples(40))
    beyond = {"text": "salt", "metadata": [span("html", 0, 9, "b")]}
    tiny.write_jsonl(Path("damaged.jsonl"), [{"text": ""}, beyond, {"txt": "x"}, *tagged_records(5, seed=1)])
    tiny.save_causal_lm("models/causal_lm", n_embd=8, n_layer=1, n_positions=48, resid_pdrop=0.1)
    small = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 50}
    tiny_tasks.save_model("models/masked_lm", "masked_lm", **small)
    tiny_tasks.save_model("models/classification", "classification", **small)
    tiny_tasks.save_model("models/text_to_text", "text_to_text", d_model=8, d_ff=8, d_kv=4)


def runs():
    for task, (name, _, _) in cases.RUNS.items():
        L.seed_everything(0)
        batches = cases.Batches()
        final = cases.validation_loss(cases.fit(task, batches), task)
        shutil.rmtree(f"runs/{task}")
        L.seed_everything(0)
        with contextlib.suppress(Stopped):
            cases.fit(task, Stop())
        module = getattr(metalm, name).load_from_checkpoint(f"runs/{task}/checkpoints/step-{cases.STOP_AT:08}.ckpt")
        module.export(f"exports/{task}")
        loss = cases.validation_loss(module, task)
        write(f"{task}.json", {"loss": loss, "final_loss": final, "batches": batches.seen[cases.STOP_AT :]})


def orders():
    found = {}
    for name, (task, changes) in cases.ORDERS.items():
        data = cases.data_module(task, **changes)
        train = list(data.train_dataloader())
        names = list(cases.tensors(train[0]))
        digests = {"train": cases.digest(train, names), "validation": cases.digest(data.val_dataloader(), names)}
        found[name] = digests | {"tensors": names, "identity": data._identity()}
    write("orders.json", found)


def experiment():
    Path("experiment.yaml").write_text(yaml.safe_dump(cases.EXPERIMENT))
    metalm.experiment("experiment.yaml")
    results = {path.parent.relative_to("runs/study").as_posix(): cases.read(path) for path in results_files()}
    write("experiment.json", {name: result["loss"] for name, result in results.items()})
    shutil.copy("runs/study/report.json", "report.json")
    shutil.rmtree("runs/study")
    # Seed 0 is finished, and seed 1 has half of one arm.
    metalm.experiment("experiment.yaml", {"seeds": [0]})
    callbacks = [{"class_path": "metalm.Checkpoints", "init_args": {"every_n_steps": cases.STOP_AT}}]
    metalm.Throughput.on_train_batch_start = Stop.on_train_batch_start
    metalm.Throughput.on_train_batch_end = lambda *_: None
    with contextlib.suppress(Stopped):
        metalm.experiment("experiment.yaml", {"trainer.callbacks": callbacks})
    unneeded = [path for name in ("best", "*4") for path in Path("runs/study").glob(f"*/seed-0/*/{name}.ckpt")]
    for path in [*Path("runs/study").glob("report*"), *unneeded]:
        shutil.rmtree(path) if path.is_dir() else path.unlink()


def results_files():
    return sorted(Path("runs/study").glob("*/*/result.json"))


def interface(commands, find_config, recipe_names):
    names = {name: cases.arguments(getattr(metalm, name)) for name in metalm.__all__}
    for owners, members in MEMBERS.items():
        for owner in owners.split():
            for member in members.split():
                names[f"{owner}.{member}"] = cases.arguments(getattr(getattr(metalm, owner), member))
    flags = {}
    for command in commands.split():
        with contextlib.redirect_stdout(io.StringIO()) as text, contextlib.suppress(SystemExit):
            main([command, "--help"])
        flags[command] = sorted(set(re.findall(r"(?m)^  (?:-\w[^,\n]*, )?(--[\w.]+)", text.getvalue())))
    recipes = {name: yaml.safe_load(Path(find_config(name)).read_text()) for name in recipe_names()}
    Path("interface.json").write_text(json.dumps({"names": names, "flags": flags, "recipes": recipes}) + "\n")


if __name__ == "__main__":
    from metalm.cli.recipes import find_config, recipe_names

    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    inputs()
    runs()
    orders()
    interface(COMMANDS, find_config, recipe_names)
    cases.data_module("causal_lm", train=tagged_records(24), cache_dir="cache").setup()
    for lock in Path("cache").glob("*.lock"):
        lock.unlink()
    experiment()
