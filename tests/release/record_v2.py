"""How `v2` was made: `python -m tests.release.record_v2 FOLDER`, with this folder copied into commit aef5631.

The fixtures stand for users' files. Never make them again with later code.
"""

import contextlib
import os
import shutil
import sys
from functools import partial
from importlib import import_module
from pathlib import Path

import lightning as L
import yaml

import metalm
from tests import tiny, tiny_chat, tiny_tasks
from tests.batches import span, tagged_records
from tests.distributed.processes import run_jobs
from tests.release import cases_v2
from tests.release.cases import Batches
from tests.release.record import Stop, Stopped, interface, results_files, write

COMMANDS = (
    "demo fit validate test predict prepare cache inspect compare experiment score evaluate attribute harness "
    "generate export annotate doctor"
)


def inputs():
    tiny.write_jsonl(Path("documents.jsonl"), tagged_records(28))
    tiny.write_jsonl(Path("others.jsonl"), tiny.records(16, seed=2, max_words=20))
    tiny.write_jsonl(Path("chats.jsonl"), tiny_chat.conversations(28, max_rounds=1, max_words=3))
    tiny.write_jsonl(Path("scored-chats.jsonl"), tiny_chat.conversations(4, seed=1, max_rounds=1, max_words=3))
    examples = tiny_tasks.examples(32)
    for row in examples[::3]:
        row |= {"text": row["text"] + " {ø}", "target": f"<{row['target']}>\nthe salt marsh", "source": "Tromsø"}
    tiny.write_jsonl(Path("examples.jsonl"), examples)
    tagged = {"title": "ferry", "metadata": [span("html", 0, 2, "b")]}
    scored = [row | tagged | {"text": "the gulls " + row["text"]} for row in tiny_tasks.examples(8, seed=3)]
    tiny.write_jsonl(Path("scored.jsonl"), scored)

    tiny.save_causal_lm("models/gpt2", n_embd=8, n_layer=1, n_positions=48, resid_pdrop=0.1)
    small = {"hidden_size": 8, "intermediate_size": 8, "max_position_embeddings": 50}
    tiny.save_causal_lm("models/chat", "llama", vocab_size=len(tiny_chat.tokenizer()), num_hidden_layers=1, **small)
    tiny_chat.tokenizer().save_pretrained("models/chat")
    tiny_tasks.save_model("models/roberta", "masked_lm", **small)
    tiny_tasks.save_model("models/bert", "classification", **small)
    with_sentinels = tiny_tasks.tokenizer("t5 with sentinels")
    tiny_tasks.save_model("models/t5", "text_to_text", d_model=8, d_ff=8, d_kv=4, vocab_size=len(with_sentinels))
    with_sentinels.save_pretrained("models/t5")


def fit_on_two_ranks():
    L.seed_everything(0)
    cases_v2.fit("shards", KeepShards(), ranks=2)


class KeepShards(L.Callback):
    """The run goes on to its end, which waits for every write, so the shards of the middle are kept from deletion."""

    def setup(self, trainer, *_, **__):
        trainer.checkpoint_callback.keep_last = 9


def runs():
    for name, run in cases_v2.RUNS.items():
        L.seed_everything(0)
        batches = Batches()
        _, trainer = cases_v2.fit(name, batches)
        final = trainer.callback_metrics["val/loss"].item()
        shutil.rmtree(f"runs/{name}")
        checkpoint = Path(f"runs/{name}/checkpoints/step-{cases_v2.STOP_AT:08}.ckpt")
        if name == "shards":
            run_jobs(Path.cwd(), {"shards": partial(import_module(__spec__.name).fit_on_two_ranks)})
            remove(set(checkpoint.parent.iterdir()) - {checkpoint})
            remove([Path("jobs.json"), Path("output.log"), *Path().glob("shards.rank*.pt")])
        else:
            L.seed_everything(0)
            with contextlib.suppress(Stopped):
                cases_v2.fit(name, Stop())
        module = getattr(metalm, run.module).load_from_checkpoint(checkpoint)
        if name not in ("mixture", "large", "shards"):
            module.export(f"exports/{name}", adapters=run.lora is not None)
        loss = cases_v2.validation_loss(module, name)
        write(f"{name}.json", {"loss": loss, "final_loss": final, "batches": batches.seen[cases_v2.STOP_AT :]})


def experiment():
    Path("experiment.yaml").write_text(yaml.safe_dump(cases_v2.EXPERIMENT, sort_keys=False))
    metalm.experiment("experiment.yaml")
    shutil.copy("runs/study/report.json", "report.json")
    shutil.rmtree("runs/study")
    # Seed 0 is finished. In seed 1, `real` has stopped after the step from which `cooled` will branch.
    metalm.experiment("experiment.yaml", {"seeds": [0]})

    def stop(_, trainer, *__):
        if trainer.global_step == 7 and Path("runs/study/real/seed-1/forks").exists():
            raise Stopped

    metalm.Throughput.on_train_batch_start = stop
    metalm.Throughput.on_train_batch_end = lambda *_: None
    with contextlib.suppress(Stopped):
        metalm.experiment("experiment.yaml")
    finished = [path.parent for path in results_files()]
    remove(Path("runs/study").glob("report*"))
    remove(Path("runs/study").glob("*/*/checkpoints/best.ckpt"))
    remove(path for run in finished for path in sorted(run.glob("checkpoints/step-*"))[:-1])


def remove(paths):
    for path in list(paths):
        shutil.rmtree(path) if path.is_dir() else path.unlink()


if __name__ == "__main__":
    os.makedirs(sys.argv[1])
    os.chdir(sys.argv[1])
    inputs()
    runs()
    recipes = import_module("metalm.run_config.recipes")  # Its place in that commit.
    interface(COMMANDS, recipes.find_config, recipes.recipe_names)
    cases_v2.data_module("causal_lm", train=tagged_records(28), cache_dir="cache").setup()
    experiment()
    remove([*Path().rglob("*.lock"), Path("cache/locks")])
    # The peft folder names its base model by an absolute path, which no other machine has.
    for path in map(Path("exports/lora").joinpath, ("adapter_config.json", "README.md", "metalm.json")):
        path.write_text(path.read_text().replace(f"{Path.cwd()}/", ""))
