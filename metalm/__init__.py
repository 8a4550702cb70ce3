"""Train language models on text with metadata, and measure whether it helped. Import from here alone."""

import ast
import importlib
import importlib.util
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

# The public names, which editors and type checkers see too. `as` marks a name as public.
if TYPE_CHECKING:
    from callbacks.checkpointing.checkpoints import Checkpoints as Checkpoints
    from callbacks.export import Export as Export
    from callbacks.samples import Samples as Samples
    from callbacks.throughput import Throughput as Throughput
    from callbacks.xla_report import XLAReport as XLAReport
    from datamodules.errors import MetalmError as MetalmError
    from datamodules.metadata.config import MetadataConfig as MetadataConfig
    from datamodules.metadata.config import TagRule as TagRule
    from datamodules.metadata.document import Span as Span
    from datamodules.metadata.formats import MetadataFormat as MetadataFormat
    from datamodules.metadata.formats import register_format as register_format
    from datamodules.metadata.formats import render as render
    from datamodules.read.options import HubDataset as HubDataset
    from datamodules.read.options import ReadOptions as ReadOptions
    from datamodules.tasks.causal import MetadataDataModule as MetadataDataModule
    from datamodules.tasks.chat.module import ChatDataModule as ChatDataModule
    from datamodules.tasks.masked import MaskedLMDataModule as MaskedLMDataModule
    from datamodules.tasks.pairs.classification import ClassificationDataModule as ClassificationDataModule
    from datamodules.tasks.pairs.text_to_text import TextToTextDataModule as TextToTextDataModule
    from datamodules.tasks.spans.module import SpanCorruptionDataModule as SpanCorruptionDataModule
    from lightning_modules.causal_lm import CausalLM as CausalLM
    from lightning_modules.masked_lm import MaskedLM as MaskedLM
    from lightning_modules.seq2seq_lm import Seq2SeqLM as Seq2SeqLM
    from lightning_modules.sequence_classifier import SequenceClassifier as SequenceClassifier
    from lightning_modules.settings import Lora as Lora
    from metalm.accelerators.fsdp import ShardedStrategy as ShardedStrategy
    from metalm.accelerators.mlu import MLUAccelerator as MLUAccelerator
    from metalm.accelerators.mlu import MLUDDPStrategy as MLUDDPStrategy
    from metalm.accelerators.mlu import SingleMLUStrategy as SingleMLUStrategy
    from metalm.accelerators.xla import PJRTAccelerator as PJRTAccelerator
    from metalm.accelerators.xla import PJRTStrategy as PJRTStrategy
    from metalm.accelerators.xla import XLAMixedPrecision as XLAMixedPrecision
    from metalm.demo import demo_records as demo_records
    from metalm.evaluation.accuracy import evaluate as evaluate
    from metalm.evaluation.attribution import attribute as attribute
    from metalm.evaluation.comparison import compare as compare
    from metalm.evaluation.harness import harness_model as harness_model
    from metalm.evaluation.losses import score as score
    from metalm.experiments.running import experiment as experiment
    from metalm.generation import generate as generate
    from metalm.predictions import predict as predict
    from metalm.trainer import Trainer as Trainer

# Each name is loaded on first use, because importing torch takes seconds and `metalm --help` should not.
_MODULE_OF = {
    alias.asname: node.module
    for node in ast.walk(ast.parse(Path(__file__).read_bytes()))
    if isinstance(node, ast.ImportFrom) and node.module
    for alias in node.names
    if alias.asname
}
__all__ = sorted(_MODULE_OF)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_OF:
        raise AttributeError(f"module 'metalm' has no attribute {name!r}")
    return getattr(importlib.import_module(_MODULE_OF[name]), name)


def __dir__() -> list[str]:
    return __all__


def _refuse_shadowed_packages() -> None:
    root = Path(__file__).resolve().parent.parent
    for name in ("callbacks", "datamodules", "lightning_modules"):
        spec = importlib.util.find_spec(name)
        if spec and spec.origin and Path(spec.origin).resolve().parent != root / name:
            raise ImportError(
                f"{spec.origin} hides the `{name}` package that metalm needs. Rename it, and start again."
            )


_refuse_shadowed_packages()
# In a notebook without ipywidgets tqdm says this as it is imported, and then draws its bars as text, which is fine.
warnings.filterwarnings("ignore", "IProgress not found")
