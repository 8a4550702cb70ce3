"""A real fine-tuning run that needs no data file."""

import ast
import importlib.util
import itertools
import random
import shlex
import sys
import warnings
from collections.abc import Iterator
from pathlib import Path

import lightning as L
from rich.console import Console

from datamodules.metadata.config import MetadataConfig
from datamodules.tasks.causal import MetadataDataModule
from lightning_modules.causal_lm import CausalLM
from metalm.evaluation.comparison import compare
from metalm.trainer import Trainer

_PACKAGES = ("numpy", "torch", "matplotlib", "pyarrow", "asyncio", "lightning")
_PER_PACKAGE = 60
_DOCSTRING_LENGTHS = range(200, 500)


def run_demo(model: str = "distilbert/distilgpt2", steps: int = 100, accelerator: str = "auto") -> None:
    """Fine-tune a small model on the docstrings of installed packages, with their source and title.

    Args:
        model: A causal language model: a Hub name or a folder.
        steps: Optimizer steps.
        accelerator: tpu, gpu, cpu, mlu or auto.
    """
    L.seed_everything(0, verbose=False)
    records = demo_records()
    print(f"Corpus: {len(records)} docstrings of {', '.join(_PACKAGES)}.")
    metadata = MetadataConfig(keys=["source", "title"])
    data = MetadataDataModule(
        records, tokenizer=model, seq_len=128, batch_size=2, metadata=metadata, validation_fraction=0.08
    )
    module = CausalLM(model, learning_rate=2e-4, warmup_steps=0.1)
    trainer = Trainer(accelerator=accelerator, devices=1, max_steps=steps, log_every_n_steps=2)
    before = trainer.validate(module, data, verbose=False)[0]["val/perplexity"]
    trainer.fit(module, data)
    comparison = compare(
        module,
        data,
        each_key=False,
        trainer=Trainer(
            accelerator=accelerator, devices=1, logger=False, enable_checkpointing=False, enable_progress_bar=False
        ),
    )
    comparison.save(str(trainer.log_dir))
    after = comparison.data["conditions"]["real"]["perplexity"]
    print(f"\nValidation perplexity: {before:.1f} before, {after:.1f} after {steps} steps.")
    print(f"See the curves with: {_command('tensorboard')} --logdir {shlex.quote(str(trainer.log_dir))}")
    print(f"The report below is also a page, with sample passages: {trainer.log_dir}/report.html\n")
    Console().print(comparison)
    print("\nTo learn whether metadata helps on your own file, with the fields text, url, title and timestamp:")
    print(f"  {_command('metalm')} experiment --config metadata_study --data.train YOUR_FILE.jsonl")


def _command(name: str) -> str:
    """A program's full path, since `make demo` does not activate its virtual environment."""
    path = Path(sys.executable).with_name(name)
    return shlex.quote(str(path)) if path.exists() else name


def demo_records() -> list[dict[str, str]]:
    """A small real corpus: docstrings of installed packages, with their `source` and `title`.

    Example:
        ```python
        data = metalm.MetadataDataModule(metalm.demo_records(), metadata={"keys": ["source", "title"]})
        ```
    """
    return [record for package in _PACKAGES for record in itertools.islice(_docstrings_of(package), _PER_PACKAGE)]


def _docstrings_of(package: str) -> Iterator[dict[str, str]]:
    spec = importlib.util.find_spec(package)
    if spec is None or not spec.origin:
        return
    root = Path(spec.origin).parent
    files = sorted(path for path in root.rglob("*.py") if "tests" not in path.parts)
    random.Random(0).shuffle(files)
    for path in files:
        try:
            with warnings.catch_warnings(action="ignore"):
                tree = ast.parse(path.read_bytes())
        except (SyntaxError, ValueError):
            continue
        for node in ast.walk(tree):
            if not isinstance(node, ast.FunctionDef | ast.ClassDef):
                continue
            text = ast.get_docstring(node) or ""
            if len(text) in _DOCSTRING_LENGTHS:
                # Without the indentation, which GPT-2 would spell a space at a time.
                yield {"text": " ".join(text.split()), "source": package, "title": node.name}
