"""Training speed on one GPU, beside transformers' Trainer. It downloads nothing.

    python -m benchmarks.gpu
    python -m benchmarks.gpu --rehearse

Weights and tokens are random. Every row is one full chunk, so all contenders do the same arithmetic, and packing gains
nothing. MFU counts 6 operations for each weight of a product, and attention's whole square, as llm.c and PaLM do.
The targets on an H100 are 40% MFU, and 1.15 times the best peer. `--rehearse` runs tiny shapes on the CPU.
"""

import argparse
import logging
import multiprocessing
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from typing import Any, NamedTuple

import lightning as L
import torch
import transformers as hf
from lightning.fabric.utilities.throughput import get_available_flops

import metalm
from benchmarks.synthetic import documents, word_tokenizer
from callbacks.throughput import flops_per_token
from lightning_modules.devices import peak_memory

WARMUP_STEPS = 4


class Shape(NamedTuple):
    config: dict[str, Any]
    rows: int  # On a GPU of 80 GB. A smaller one takes its share.
    length: int


_GPT2 = {"model_type": "gpt2", "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
_LLAMA = {"model_type": "llama", "tie_word_embeddings": True, "num_attention_heads": 32, "num_key_value_heads": 8}
_BILLION = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
_TINY = {"hidden_size": 256, "num_hidden_layers": 1, "vocab_size": 301}
SHAPES = {"GPT-2 124M": Shape(_GPT2, 32, 1024), "Llama 1B": Shape(_LLAMA | _BILLION, 4, 2048)}
REHEARSED = {
    "Tiny GPT-2": Shape(_GPT2 | _TINY | {"n_head": 2}, 2, 32),
    "Tiny Llama": Shape(_LLAMA | _TINY | {"intermediate_size": 64}, 2, 32),
}


@dataclass(frozen=True)
class Setting:
    shape: Shape
    device: str
    dtype: torch.dtype
    steps: int
    scratch: str


class Result(NamedTuple):
    tokens_per_second: float
    flops_per_token: float
    memory: int
    remark: str = ""


class Clock:
    """Waits for the device twice: after the warm-up, and after the last step."""

    def __init__(self, setting: Setting) -> None:
        self._setting = setting
        self._times: list[float] = []
        self._tokens = 0

    def step_ended(self, step: int, tokens: int) -> None:
        self._tokens += tokens if step > WARMUP_STEPS else 0
        if step in (WARMUP_STEPS, WARMUP_STEPS + self._setting.steps):
            getattr(torch, self._setting.device).synchronize()
            self._times.append(time.perf_counter())

    def result(self, model: Any, remark: str = "") -> Result:
        config = model.config
        attention = 12 * config.num_hidden_layers * config.hidden_size * self._setting.shape.length
        start, end = self._times
        memory = peak_memory(torch.device(self._setting.device))
        return Result(self._tokens / (end - start), flops_per_token(model) + attention, memory, remark)


def _model(setting: Setting) -> Any:
    config = hf.AutoConfig.for_model(**setting.shape.config, use_cache=False, bos_token_id=0, eos_token_id=0)
    with torch.device(setting.device):
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32)


def ours(setting: Setting, compiled: bool) -> Result:
    shape, clock = setting.shape, Clock(setting)
    steps = WARMUP_STEPS + setting.steps

    class Timer(L.Callback):
        def on_train_batch_end(self, trainer: L.Trainer, module: Any, outputs: Any, batch: Any, index: int) -> None:
            clock.step_ended(trainer.global_step, batch.info.text_tokens)

    data = metalm.MetadataDataModule(
        documents(shape.rows * (steps + 1), shape.length - 2),  # With BOS and EOS, each fills a row.
        tokenizer=word_tokenizer(),
        seq_len=shape.length,
        batch_size=shape.rows,
        validation_fraction=0,
        cache_dir=setting.scratch,
    )
    module = metalm.CausalLM(_model(setting), compile=compiled)
    metalm.Trainer(
        accelerator=setting.device,
        devices=1,
        precision={torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}.get(setting.dtype),
        max_steps=steps,
        callbacks=[Timer()],
        default_root_dir=setting.scratch,
        enable_checkpointing=False,
        enable_progress_bar=False,
    ).fit(module, data)
    return clock.result(module.model, f"Attention is {module.runner.path}" if module.runner.path else "")


def peer(setting: Setting, **options: bool) -> Result:
    shape, clock = setting.shape, Clock(setting)
    steps = WARMUP_STEPS + setting.steps

    class Timer(hf.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            clock.step_ended(state.global_step, shape.rows * shape.length)

    on_gpu = setting.device == "cuda"
    arguments = hf.TrainingArguments(
        output_dir=setting.scratch,
        per_device_train_batch_size=shape.rows,
        max_steps=steps,
        optim="adamw_torch_fused",
        use_cpu=not on_gpu,
        bf16=setting.dtype == torch.bfloat16,
        fp16=setting.dtype == torch.float16,
        tf32=(on_gpu and setting.dtype == torch.bfloat16) or None,
        logging_nan_inf_filter=False,  # It would wait for the device in each step.
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=on_gpu,
        **options,
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(256, (shape.rows * steps, shape.length))]
    model = _model(setting)
    trainer = hf.Trainer(model, arguments, train_dataset=rows, callbacks=[Timer()])
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()
    return clock.result(model)


CONTENDERS: dict[str, Callable[[Setting], Result]] = {
    "metalm, compiled": partial(ours, compiled=True),
    "metalm": partial(ours, compiled=False),
    "Trainer": peer,
    "Trainer, compiled": partial(peer, torch_compile=True),
    "Trainer, Liger": partial(peer, use_liger_kernel=True),
}


def _in_a_new_process(work: Callable[..., Any], *arguments: Any) -> Any:
    """Forked from a server that has done the slow imports, and has not started CUDA."""
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["transformers.trainer", "metalm.trainer"])
    with ProcessPoolExecutor(1, context, logging.disable, [logging.INFO]) as pool:
        return pool.submit(work, *arguments).result()


def _outcome(name: str, setting: Setting) -> Result | str:
    """The result, or why there is none. One contender's failure does not cost the others' figures."""
    if "Liger" in name and (setting.device != "cuda" or setting.shape.config["model_type"] == "gpt2"):
        return "not run: Liger has no kernels for the CPU, or for GPT-2"
    try:
        return _in_a_new_process(CONTENDERS[name], setting)
    except Exception as error:
        return f"failed: {type(error).__name__}: {' '.join(str(error).split())[:200]}"


def _print_rows(shape: str, outcomes: dict[str, Result | str], peak: float | None) -> None:
    peers = [found for name, found in outcomes.items() if name.startswith("Trainer") and isinstance(found, Result)]
    best = max((found.tokens_per_second for found in peers), default=None)
    for name, found in outcomes.items():
        cells = ["", "", "", "", found]
        if isinstance(found, Result):
            rate = found.tokens_per_second
            mfu = f"{rate * found.flops_per_token / peak:.1%}" if peak else ""
            cells = [
                f"{rate:,.0f}",
                mfu,
                f"{found.memory / 1e9:.1f}",
                f"{rate / best:.2f}" if best else "",
                found.remark,
            ]
        print(f"| {shape} | {name} | {' | '.join(map(str, cells))} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rehearse", action="store_true", help="Run tiny shapes on the CPU. The figures mean nothing.")
    parser.add_argument("--only", nargs="+", choices=CONTENDERS, default=list(CONTENDERS), help="Contenders to run.")
    parser.add_argument("--steps", type=int, default=20, help="Timed steps.")
    parser.add_argument("--peak-tflops", type=float, help="The GPU's dense 16-bit peak, if Lightning does not know it.")
    options = parser.parse_args()
    peak = options.peak_tflops and options.peak_tflops * 1e12
    if options.rehearse:
        device, hardware, dtype, shapes = "cpu", "A rehearsal on the CPU", torch.float32, REHEARSED
    elif torch.cuda.device_count() == 1:
        card = torch.cuda.get_device_properties(0)
        device, hardware = "cuda", card.name
        dtype = torch.bfloat16 if card.major >= 8 else torch.float16
        share = min(card.total_memory / 79e9, 1)
        shapes = {name: shape._replace(rows=max(int(shape.rows * share), 1)) for name, shape in SHAPES.items()}
        peak = peak or get_available_flops(torch.device("cuda", 0), dtype)
    else:
        parser.error("This needs exactly one GPU. Choose it with CUDA_VISIBLE_DEVICES, or pass --rehearse.")

    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "transformers"))
    print(f"{hardware}, {dtype}, {options.steps} steps. {packages}\n")
    print("| Shape | Contender | Tokens/s | MFU | Peak GB | Times the best peer | |\n" + "|---" * 7 + "|")
    failed = False
    for name, shape in shapes.items():
        with tempfile.TemporaryDirectory() as scratch:
            setting = Setting(shape, device, dtype, options.steps, scratch)
            outcomes = {contender: _outcome(contender, setting) for contender in options.only}
        _print_rows(f"{name}, {shape.rows} x {shape.length}", outcomes, peak)
        failed |= any(str(found).startswith("failed") for found in outcomes.values())
    raise SystemExit(failed)


if __name__ == "__main__":
    main()
