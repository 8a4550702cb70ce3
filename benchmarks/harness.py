"""lm-evaluation-harness's tasks through `metalm.harness_model`, against the harness's own `hf` model.

    python benchmarks/harness.py FOLDER

FOLDER holds arc_easy.jsonl.gz and lambada.jsonl.gz, as {query, choices, gold}, and blimp.jsonl.gz, as {sentence_good,
sentence_bad}. Evenly spaced items of each are scored by both models, which start with BOS, and the accuracies must be
equal. The time is that of `lm_eval.simple_evaluate`, without loading the weights. The target is a ratio of 1.3.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import datasets
import lm_eval
import numpy as np
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager

import metalm
from metalm.evaluation.tasks import read_task

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M"]
ITEMS = {"arc_easy": 100, "lambada": 100, "blimp": 335}
_CHOICE = {"output_type": "multiple_choice", "doc_to_choice": "choices", "doc_to_target": "gold"}
TASKS = {
    "arc_easy": _CHOICE,
    "lambada": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{choices[0]}}",
        "metric_list": [{"metric": "acc", "aggregation": "mean", "higher_is_better": True}],
    },
    "blimp": _CHOICE | {"target_delimiter": ""},
}


def write_tasks(data: Path, folder: Path, scale: float) -> None:
    for name, count in ITEMS.items():
        items = read_task(name, data / f"{name}.jsonl.gz", max_items=round(count * scale)).items
        rows = [
            {"query": choices[0].context, "choices": [choice.continuation.lstrip() for choice in choices], "gold": gold}
            for choices, gold, _ in (item.question for item in items)
        ]
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
        source = {"data_files": {"test": str(folder / f"{name}.jsonl")}, "cache_dir": str(folder / "cache")}
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": source, "test_split": "test"}
        (folder / f"{name}.yaml").write_text(json.dumps(task | {"doc_to_text": "query"} | TASKS[name]))


def run(model: Any, task: str, manager: TaskManager, clock: Any) -> tuple[float, dict[str, float], np.ndarray]:
    """The seconds, the accuracies, and the log-likelihood of each request."""
    start = clock()
    results = lm_eval.simple_evaluate(model, tasks=[task], task_manager=manager, bootstrap_iters=0)
    seconds = clock() - start
    figures = results["results"][task]
    accuracies = {name: figures[f"{name},none"] for name in ("acc", "acc_norm") if f"{name},none" in figures}
    values = [value for sample in results["samples"][task] for value, _ in sample["filtered_resps"]]
    return seconds, accuracies, np.array(values)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--models", nargs="+", default=MODELS)
    parser.add_argument("--tasks", nargs="+", default=list(TASKS), choices=list(TASKS))
    parser.add_argument("--scale", type=float, default=1, help=f"Multiplies the numbers of items, {ITEMS}.")
    parser.add_argument("--peer_batch_size", type=int, default=16)
    parser.add_argument("--cpu_time", action="store_true", help="Count CPU seconds, as on a busy machine.")
    options = parser.parse_args()
    datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
    clock = time.process_time if options.cpu_time else time.perf_counter
    all_equal = True
    with tempfile.TemporaryDirectory() as folder:
        write_tasks(options.data, Path(folder), options.scale)
        manager = TaskManager(include_path=folder, include_defaults=False)
        manager.load(options.tasks)  # So that neither side pays for converting the files.
        for name in options.models:
            peer = HFLM(name, device="cpu", dtype="float32", batch_size=options.peer_batch_size, add_bos_token=True)
            assert peer.tok_encode("The")[0] == peer.tokenizer.bos_token_id
            trainer = metalm.Trainer(accelerator="cpu", logger=False, enable_checkpointing=False)
            ours = metalm.harness_model(name, trainer=trainer)
            for task in options.tasks:
                peer_seconds, peer_accuracies, peer_values = run(peer, task, manager, clock)
                seconds, accuracies, values = run(ours, task, manager, clock)
                all_equal &= accuracies == peer_accuracies
                print(
                    f"\n{name} {task}: {accuracies} against {peer_accuracies}; log-likelihoods within "
                    f"{np.abs(values - peer_values).max():.1e}; {seconds:.1f} s against {peer_seconds:.1f} s, "
                    f"a ratio of {peer_seconds / seconds:.2f}"
                )
    if not all_equal:
        raise SystemExit("Some accuracies differ.")


if __name__ == "__main__":
    main()
