"""Compare `metalm doctor`'s estimate with the measured peak of a real fit, for three small configs.

    python benchmarks/memory_estimate.py [--accelerator gpu]

Each fit has a process of its own. On CPU the peak is that process's resident memory. On a GPU or an MLU it is the
allocator's, so the estimate's allowance for the runtime is left out, and so are CUDA graphs, which take only memory
that is spare. The exit status is 1 if an estimate is off by more than 25%. The models have random weights and nothing
is downloaded.
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

TOLERANCE = 0.25
WORDS = [f"w{index}" for index in range(500)]
_LLAMA = {"model_type": "llama", "vocab_size": 16000, "hidden_size": 512, "intermediate_size": 1536}
_NEOX = {"model_type": "gpt_neox", "vocab_size": 32000, "hidden_size": 512, "intermediate_size": 2048}
_DEPTH = {"num_hidden_layers": 8, "num_attention_heads": 8}
# One where the optimizer dominates, one where the weights and gradients do, and one where the activations do.
CONFIGS: dict[str, tuple[dict[str, Any], dict[str, Any]]] = {
    "distilgpt2's shape, AdamW": (
        {"config": {"model_type": "gpt2", "n_layer": 6, "vocab_size": 50257}},
        {"batch_size": 2, "seq_len": 256},
    ),
    "Llama, Adafactor, checkpointing": (
        {"config": _LLAMA | _DEPTH, "optimizer": "adafactor", "activation_checkpointing": True},
        {"batch_size": 4, "seq_len": 256},
    ),
    "GPT-NeoX, LoRA": ({"name_or_path": "neox", "lora": {"rank": 8}}, {"batch_size": 4, "seq_len": 512}),
}


def write_corpus(folder: Path) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    backend = Tokenizer(models.WordLevel({word: index for index, word in enumerate(["<eos>", *WORDS])}, "<eos>"))
    backend.pre_tokenizer = pre_tokenizers.Whitespace()
    PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<eos>").save_pretrained(folder / "tokenizer")
    rng = random.Random(0)
    texts = (" ".join(rng.choices(WORDS, k=rng.randint(50, 1500))) for _ in range(40))
    (folder / "train.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def write_model(folder: Path) -> None:
    """LoRA freezes only weights that were loaded. In a model made from a config, all of them train."""
    from transformers import AutoConfig, AutoModelForCausalLM

    AutoModelForCausalLM.from_config(AutoConfig.for_model(**_NEOX | _DEPTH)).save_pretrained(folder / "neox")


def measure(path: str) -> None:
    """Fit, and only then estimate, so that the estimate adds nothing to the peak."""
    from lightning_modules.devices import peak_memory
    from metalm.doctor.memory import estimate_memory
    from metalm.doctor.workload import from_config
    from metalm.run_config import RunConfig, load_config

    run = RunConfig("fit", ["--config", path])
    trainer = run.build("trainer")
    trainer.fit(run.build("model"), run.build("data"))
    device = trainer.strategy.root_device
    peak = peak_memory(device)
    estimate = estimate_memory(from_config(load_config(path).as_dict(), {}))
    print(json.dumps([estimate.total - (0 if device.type == "cpu" else estimate.runtime), peak]))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--accelerator", default="cpu")
    parser.add_argument("--measure", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.measure:
        measure(arguments.measure)
        return 0

    trainer = {"accelerator": arguments.accelerator, "devices": 1, "max_steps": 4, "limit_val_batches": 0}
    trainer |= {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    os.environ["METALM_CUDA_GRAPHS"] = "0"
    errors = []
    print("| Config | Batch | Estimate | Measured | Error |\n|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        write_corpus(folder)
        write_model(folder)
        for title, (model, shape) in CONFIGS.items():
            data = shape | {"train": "train.jsonl", "tokenizer": "tokenizer", "cache_dir": "cache"}
            config = {"model": {"init_args": model}, "data": {"init_args": data}, "trainer": trainer}
            (folder / "run.yaml").write_text(json.dumps(config))
            command = [sys.executable, str(Path(__file__).resolve()), "--measure", "run.yaml"]
            output = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=True).stdout
            estimate, peak = json.loads(output.splitlines()[-1])
            errors.append(estimate / peak - 1)
            sizes = f"{estimate / 2**30:.2f} GB | {peak / 2**30:.2f} GB"
            print(f"| {title} | {shape['batch_size']} x {shape['seq_len']} | {sizes} | {errors[-1]:+.0%} |", flush=True)
    return int(max(map(abs, errors)) > TOLERANCE)


if __name__ == "__main__":
    sys.exit(main())
