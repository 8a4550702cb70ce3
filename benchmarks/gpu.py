"""Training speed on one GPU, beside transformers' Trainer and TRL. It downloads nothing.

    python -m benchmarks.gpu
    python -m benchmarks.gpu --only Llama --minutes 20 --all
    python -m benchmarks.gpu --rehearse

Each row has a process of its own, and is printed as it ends. Rows that `--minutes` leaves no time for say so. A row
"without" something turns that one thing off, so its ratio shows what the thing is worth.

Weights and tokens are random. A row of a batch is one full chunk, so all contenders do the same arithmetic; only the
"packed" rows have the lengths of real documents. MFU counts 6 operations for each weight of a matmul, and attention's
whole square, as PaLM does. `--rehearse` runs tiny shapes on the CPU, and compiles nothing.
"""

import argparse
import contextlib
import importlib.util
import json
import logging
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

import fsspec
import lightning as L
import torch
import transformers as hf
import yaml
from lightning.fabric.utilities.throughput import get_available_flops

import metalm
from benchmarks.synthetic import word_tokenizer
from callbacks.throughput import flops_per_token
from lightning_modules import loss, optimizers
from lightning_modules.attention import gpu
from lightning_modules.attention.chunks import Chunks, one_by_one
from lightning_modules.devices import peak_memory
from metalm.recipes import find_config

WARMUP_STEPS = 4
CHARACTERS_PER_TOKEN = 4


class Shape(NamedTuple):
    config: dict[str, Any]
    rows: int  # On a GPU of 80 GB. A smaller one takes its share.
    length: int
    optimizer: str = "adamw"  # metalm's. The peers always take fused AdamW.
    packed: bool = False


def shapes() -> dict[str, Shape]:
    recipe = yaml.safe_load(Path(find_config("gpu_study")).read_text())
    model, data = recipe["model"]["init_args"], recipe["data"]["init_args"]
    study = model["config"] | {"vocab_size": recipe["train_tokenizer"]}
    gpt2 = {"model_type": "gpt2", "attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
    llama = {"model_type": "llama", "tie_word_embeddings": True, "num_attention_heads": 32, "num_key_value_heads": 8}
    llama |= {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
    return {
        "gpu_study": Shape(study, data["batch_size"], data["seq_len"], model["optimizer"]),
        "GPT-2 124M": Shape(gpt2, 32, 1024),
        "Llama 1B": Shape(llama, 4, 2048),
        "Llama 1B, packed": Shape(llama, 4, 2048, packed=True),
    }


def tiny(shape: Shape) -> Shape:
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2, "vocab_size": 301}
    if shape.config["model_type"] != "gpt2":
        sizes |= {"intermediate_size": 64, "num_key_value_heads": 2, "head_dim": 16}
    return shape._replace(config=shape.config | sizes, rows=2, length=32)


@dataclass(frozen=True)
class Setting:
    shape: Shape
    device: str
    dtype: torch.dtype
    steps: int
    scratch: str
    corpus: str


class Result(NamedTuple):
    tokens_per_second: float
    flops_per_token: float
    memory: int
    remark: str = ""


class Finished(Exception):
    """Ends a run at its last timed step with its `Result`, which saves moving the model back to the host."""


class Clock:
    """Waits for the device after the warm-up and after the last step. A late compilation starts it again."""

    def __init__(self, setting: Setting, model: Any, steps: int) -> None:
        self._setting = setting
        self._model = model
        self._steps = steps
        self._compiled = 0
        self.last_step = WARMUP_STEPS + steps
        self.tokens = 0
        self._start = 0.0

    def step_ended(self, step: int, remark: str = "") -> None:
        compiled = torch._dynamo.utils.counters["stats"]["unique_graphs"]
        if compiled > self._compiled:
            self._compiled = compiled
            self.last_step = max(step, WARMUP_STEPS) + self._steps
        if step not in (self.last_step - self._steps, self.last_step):
            return
        getattr(torch, self._setting.device).synchronize()
        if step < self.last_step:
            self.tokens = 0
            self._start = time.perf_counter()
            return
        rate = self.tokens / (time.perf_counter() - self._start)
        config = self._model.config
        attention = 12 * config.num_hidden_layers * config.hidden_size * self._setting.shape.length
        flops = 0 if self._setting.shape.packed else flops_per_token(self._model) + attention
        raise Finished(Result(rate, flops, peak_memory(torch.device(self._setting.device)), remark))


def _model(setting: Setting, **options: Any) -> Any:
    config = hf.AutoConfig.for_model(**setting.shape.config, use_cache=False, bos_token_id=0, eos_token_id=0)
    with torch.device(setting.device):
        return hf.AutoModelForCausalLM.from_config(config, dtype=torch.float32, **options)


def _chunks(setting: Setting, batches: int) -> list[list[int]]:
    """Random text tokens for more than this many batches. With BOS and EOS, each chunk fits in a row."""
    longest = setting.shape.length - 2
    wanted = 1.5 * batches * setting.shape.rows * longest
    documents = [longest]
    if setting.shape.packed:
        with fsspec.open(setting.corpus, "rt", compression="infer") as lines:
            documents = [len(json.loads(line)["text"]) // CHARACTERS_PER_TOKEN for line in lines]
    generator = random.Random(0)
    lengths: list[int] = []
    while sum(lengths) < wanted:
        whole, rest = divmod(generator.choice(documents), longest)
        lengths += [longest] * whole + [rest] * (rest > 0)
    return [generator.choices(range(1, 256), k=length) for length in lengths]


def _clip_apart(clip: Callable[..., Any], *arguments: Any) -> Any:
    return clip(*arguments[:-1], False)


def _choose_without_cudnn(choose: Callable[..., Any], *arguments: Any) -> Any:
    *shared, layout, _ = arguments
    return choose(*shared, "padded" if layout == "rows" else layout, True)


WITHOUT: dict[str, Callable[[], Any]] = {
    "": contextlib.nullcontext,
    "CUDA graphs": lambda: mock.patch.dict(os.environ, METALM_CUDA_GRAPHS="0"),
    "cuDNN and sdpa": lambda: mock.patch.object(gpu, "choose", partial(_choose_without_cudnn, gpu.choose)),
    "large loss blocks": lambda: mock.patch.object(loss, "block_logits", lambda *_: loss.BLOCK_ELSEWHERE),
    "the lean softmax": lambda: mock.patch.object(loss, "score_plain", loss.score_in_place),
    "fused clipping": lambda: mock.patch.object(
        optimizers, "clip_gradients", partial(_clip_apart, optimizers.clip_gradients)
    ),
}


def ours(setting: Setting, compiled: bool = True, batches: int = 1, without: str = "", **options: bool) -> None:
    shape = setting.shape
    module = metalm.CausalLM(_model(setting), compile=compiled, optimizer=shape.optimizer)
    clock = Clock(setting, module.model, -(-setting.steps // batches))

    class Timer(L.Callback):
        def on_train_batch_end(self, trainer: L.Trainer, _: Any, outputs: Any, batch: Any, index: int) -> None:
            clock.tokens += batch.info.text_tokens
            graphs = module.cuda_graphs.reason
            remark = f"No CUDA graphs: {graphs}." if graphs else "CUDA graphs."
            if module.runner.path:
                remark += f" Attention is {module.runner.path}"
            if (index + 1) % batches == 0:
                clock.step_ended(trainer.global_step, remark)

    chunks = _chunks(setting, batches * (clock.last_step + 1))
    data = metalm.MetadataDataModule(
        [{"text": " ".join(f"w{token - 1}" for token in chunk)} for chunk in chunks],
        tokenizer=word_tokenizer(),
        seq_len=shape.length,
        batch_size=shape.rows,
        validation_fraction=0,
        cache_dir=setting.scratch,
    )
    trainer = metalm.Trainer(
        accelerator=setting.device,
        devices=1,
        precision={torch.bfloat16: "bf16-mixed", torch.float16: "16-mixed"}.get(setting.dtype),
        max_steps=10 * clock.last_step,
        accumulate_grad_batches=batches,
        callbacks=[Timer()],
        logger=False,
        default_root_dir=setting.scratch,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
        **options,
    )
    trainer.strategy.teardown = lambda: None
    torch.utils.deterministic.fill_uninitialized_memory = False  # As in an experiment.
    with WITHOUT[without]():
        trainer.fit(module, data)


def _peer_arguments(setting: Setting, clock: Clock) -> dict[str, Any]:
    on_gpu = setting.device == "cuda"
    return {
        "output_dir": setting.scratch,
        "per_device_train_batch_size": setting.shape.rows,
        "max_steps": clock.last_step,
        "optim": "adamw_torch_fused",
        "use_cpu": not on_gpu,
        "bf16": setting.dtype == torch.bfloat16,
        "fp16": setting.dtype == torch.float16,
        "tf32": (on_gpu and setting.dtype == torch.bfloat16) or None,
        "logging_nan_inf_filter": False,  # It would wait for the device in each step.
        "logging_strategy": "no",
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": on_gpu,
    }


def _train_peer(trainer: Any, clock: Clock, text_tokens: Callable[[dict[str, Any]], int]) -> None:
    """The batches are made and counted before the clock starts, which favours the peer."""
    batches = [batch for batch, _ in zip(trainer.get_train_dataloader(), range(clock.last_step), strict=False)]
    counts = [text_tokens(batch) for batch in batches]
    trainer.get_train_dataloader = lambda: torch.utils.data.DataLoader(batches, batch_size=None, collate_fn=dict)

    class Timer(hf.TrainerCallback):
        def on_step_end(self, args: Any, state: Any, *_: Any, **__: Any) -> None:
            clock.tokens += counts[state.global_step - 1]
            clock.step_ended(state.global_step)

    trainer.add_callback(Timer())
    trainer.remove_callback(hf.PrinterCallback)
    trainer.train()


def peer(setting: Setting, **options: bool) -> None:
    model = _model(setting)
    clock = Clock(setting, model, setting.steps)
    rows = torch.randint(256, (setting.shape.rows * clock.last_step, setting.shape.length))
    arguments = hf.TrainingArguments(**_peer_arguments(setting, clock), **options)
    trainer = hf.Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows])
    _train_peer(trainer, clock, lambda batch: batch["input_ids"].numel())


def _varlen(module: Any, query: Any, key: Any, value: Any, mask: Any, scaling: float, **batch: Any) -> Any:
    """For TRL: the FlashAttention-2 inside torch, which needs no build. With sdpa it would mask one long row."""
    starts = batch["cu_seq_lens_q"]
    lengths = [] if query.is_cuda else [length for length in starts.diff().tolist() if length]
    inputs = [tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value)]
    kernel = gpu.flash if query.is_cuda else one_by_one
    return kernel(*inputs, Chunks(lengths, starts, batch["max_length_q"], causal=True), scaling, 0.0, None)[None], None


def trl_packed(setting: Setting) -> None:
    import datasets
    import trl

    datasets.disable_progress_bars()
    hf.AttentionInterface.register("varlen", _varlen)
    model = _model(setting, attn_implementation="varlen")
    clock = Clock(setting, model, setting.steps)
    examples = datasets.Dataset.from_list(
        [{"input_ids": [0, *chunk, 0]} for chunk in _chunks(setting, clock.last_step)]
    )
    packing = {"packing": True, "padding_free": True, "max_length": setting.shape.length}
    arguments = trl.SFTConfig(**_peer_arguments(setting, clock), **packing, activation_checkpointing=False)
    trainer = trl.SFTTrainer(model, arguments, train_dataset=examples, processing_class=word_tokenizer())
    _train_peer(trainer, clock, lambda batch: int(batch["input_ids"].count_nonzero()))


class Row(NamedTuple):
    shape: str
    contender: str
    train: Callable[[Setting], None]
    beside: str = ""  # The earlier contender of this shape that its rate is divided by.
    needs: str = ""  # A package.


def _without(shape: str, what: str, compiled: bool = True, **options: bool) -> Row:
    base = "metalm, compiled" if compiled else "metalm"
    return Row(shape, f"{base}, without {what}", partial(ours, compiled=compiled, without=what, **options), base)


_COMPILED_PEER = partial(peer, torch_compile=True)
# The targets come first, in case time runs out. An experiment on a GPU is deterministic.
ROWS = [
    Row("gpu_study", "Trainer, compiled", _COMPILED_PEER),
    Row("gpu_study", "metalm, compiled", partial(ours, deterministic=True), "Trainer, compiled"),
    Row("GPT-2 124M", "metalm, compiled", ours),
    Row("Llama 1B", "metalm, compiled", ours),
    Row("Llama 1B", "metalm, compiled, 8 batches a step", partial(ours, batches=8), "metalm, compiled"),
    Row("Llama 1B, packed", "TRL, padding-free", trl_packed, needs="trl"),
    Row("Llama 1B, packed", "metalm, compiled", ours, "TRL, padding-free"),
    Row("Llama 1B", "Trainer", peer, "metalm, compiled"),
    Row("Llama 1B", "metalm", partial(ours, compiled=False), "Trainer"),
    _without("gpu_study", "CUDA graphs", deterministic=True),
    _without("Llama 1B", "cuDNN and sdpa", compiled=False),
    _without("Llama 1B", "the lean softmax", compiled=False),
    _without("Llama 1B", "large loss blocks", compiled=False),
    _without("Llama 1B", "fused clipping", compiled=False),
    _without("GPT-2 124M", "CUDA graphs"),
    Row("gpu_study", "metalm, compiled, not deterministic", ours, "metalm, compiled"),
]
# With `--all`. Trainer compiles a whole model at once, which takes minutes.
MORE_ROWS = [
    _without("Llama 1B, packed", "cuDNN and sdpa"),
    Row("GPT-2 124M", "metalm", partial(ours, compiled=False), "metalm, compiled"),
    Row("GPT-2 124M", "Trainer", peer, "metalm, compiled"),
    Row("GPT-2 124M", "Trainer, compiled", _COMPILED_PEER, "metalm, compiled"),
    Row("Llama 1B", "Trainer, compiled", _COMPILED_PEER, "metalm, compiled"),
    Row("Llama 1B", "Trainer, Liger", partial(peer, use_liger_kernel=True), "metalm, compiled", "liger_kernel"),
]


def _report(train: Callable[[Setting], None], setting: Setting, pipe: Connection) -> None:
    os.setsid()  # So that the compiler's workers end with it.
    logging.disable(logging.INFO)
    try:
        train(setting)
    except Finished as finished:
        pipe.send(finished.args[0])
    except Exception as error:
        pipe.send(f"failed: {type(error).__name__}: {' '.join(str(error).split())[:200]}")


def _outcome(row: Row, setting: Setting, seconds: float) -> Result | str:
    """The result, or why there is none. One contender's failure does not cost the others' figures."""
    if row.needs and not importlib.util.find_spec(row.needs):
        return f"not run: it needs {row.needs}"
    if seconds <= 0:
        return "not run: out of time"
    # Forked from a server that has done the slow imports, and has not started CUDA.
    context = multiprocessing.get_context("forkserver")
    models = [f"transformers.models.{name}.modeling_{name}" for name in ("gpt2", "llama", "qwen3")]
    context.set_forkserver_preload(["transformers.trainer", "metalm.trainer", "lightning_modules.causal_lm", *models])
    receiver, sender = context.Pipe(duplex=False)
    process = context.Process(target=_report, args=(row.train, setting, sender))
    process.start()
    sender.close()
    try:
        if not receiver.poll(seconds):
            return "stopped: out of time"
        outcome = receiver.recv()
        process.join(5)
        return outcome
    except EOFError:
        return "failed: its process ended without a result"
    finally:
        _end_group(process.pid)
        process.kill()
        process.join()


def _end_group(leader: Any) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(leader, signal.SIGKILL)


def source_files(count: int) -> Iterator[dict[str, str]]:
    """Real documents that every installation has: Python files of our dependencies."""
    roots = [Path(package.__file__).parent for package in (torch, hf, L)]
    paths = [(root, path) for root in roots for path in sorted(root.rglob("*.py")) if 500 < path.stat().st_size < 20000]
    for number, (root, path) in enumerate(random.Random(0).sample(paths, count)):
        url = f"https://{root.name}.example/{path.relative_to(root)}"
        text = path.read_text(encoding="utf-8")
        yield {"text": text, "url": url, "title": path.stem, "timestamp": f"{2000 + number % 20}-01-01"}


def study(corpus: str, scratch: str, rehearses: bool, seconds: float) -> str:
    """`metadata_study` as a user runs it, from the command to the report, with an empty cache."""
    command = [sys.executable, "-m", "metalm", "experiment", "--config=metadata_study", f"--data.train={corpus}"]
    command += [f"--trainer.default_root_dir={scratch}/runs", f"--data.cache_dir={scratch}/study-cache"]
    if rehearses:
        command += ["--trainer.accelerator=cpu", "--trainer.max_steps=2", "--curve_points=1", "--workers=1"]
        command += ["--arms=[absent,real]", "--seeds=[0,1]", "--train_tokenizer=300"]
    else:
        command += ["--trainer.accelerator=gpu"]
    log = Path(scratch, "study.log")
    start = time.perf_counter()
    with log.open("w") as output:
        process = subprocess.Popen(command, stdout=output, stderr=output, start_new_session=True)
    try:
        if process.wait(seconds):
            return f"failed: {' '.join(log.read_text().split())[-300:]}"
    except subprocess.TimeoutExpired:
        return f"stopped: not done after {seconds:.0f} s"
    finally:
        _end_group(process.pid)
    return f"{time.perf_counter() - start:.0f} s from the command to the report"


def _cells(outcome: Result | str, beside: Result | str | None, row: Row, peak: float | None) -> list[str]:
    if isinstance(outcome, str):
        return ["", "", "", "", outcome]
    rate = outcome.tokens_per_second
    mfu = f"{rate * outcome.flops_per_token / peak:.1%}" if peak and outcome.flops_per_token else ""
    ratio = f"{rate / beside.tokens_per_second:.2f} x {row.beside}" if isinstance(beside, Result) else ""
    return [f"{rate:,.0f}", mfu, f"{outcome.memory / 1e9:.1f}", ratio, outcome.remark]


def main() -> None:
    started = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    add = parser.add_argument
    add("--rehearse", action="store_true", help="Run tiny shapes on the CPU. The figures mean nothing.")
    add("--only", nargs="+", default=[""], help="Run the rows whose shape and contender have one of these words.")
    add("--all", action="store_true", help="Add the other peers of the large shapes.")
    add("--minutes", type=float, default=7.5, help="Stop after this long.")
    add("--steps", type=int, default=20, help="Timed batches.")
    add("--data", help="JSON Lines with text, url, title and timestamp. Default: Python files of our dependencies.")
    add("--peak-tflops", type=float, help="The GPU's dense 16-bit peak, if Lightning does not know it.")
    options = parser.parse_args()
    peak = options.peak_tflops and options.peak_tflops * 1e12
    if options.rehearse:
        device, hardware, dtype = "cpu", "A rehearsal on the CPU", torch.float32
        sized = {name: tiny(shape) for name, shape in shapes().items()}
        os.environ["TORCHDYNAMO_DISABLE"] = "1"
    elif torch.cuda.device_count() == 1:
        card = torch.cuda.get_device_properties(0)
        device, hardware = "cuda", card.name
        dtype = torch.bfloat16 if card.major >= 8 else torch.float16
        share = min(card.total_memory / 79e9, 1)
        sized = {name: shape._replace(rows=max(int(shape.rows * share), 1)) for name, shape in shapes().items()}
        peak = peak or get_available_flops(torch.device("cuda", 0), dtype)
    else:
        parser.error("This needs exactly one GPU. Choose it with CUDA_VISIBLE_DEVICES, or pass --rehearse.")

    def seconds_left() -> float:
        return 60 * options.minutes - (time.monotonic() - started)

    def is_wanted(name: str) -> bool:
        return any(word in name for word in options.only)

    packages = ", ".join(f"{name} {version(name)}" for name in ("torch", "lightning", "transformers"))
    print(f"{hardware}, {dtype}, {options.steps} steps. {packages}\n")
    print("| Shape | Contender | Tokens/s | MFU | Peak GB | Ratio | |\n" + "|---" * 7 + "|", flush=True)
    outcomes: dict[tuple[str, str], Result | str] = {}
    with tempfile.TemporaryDirectory() as scratch:
        corpus = options.data or f"{scratch}/corpus.jsonl"
        if not options.data:
            records = source_files(40 if options.rehearse else 800)
            Path(corpus).write_text("".join(json.dumps(record) + "\n" for record in records))
        if is_wanted("metadata_study"):
            outcomes["metadata_study", ""] = remark = study(corpus, scratch, options.rehearse, seconds_left() / 2)
            print(f"| metadata_study | metalm experiment |  |  |  |  | {remark} |", flush=True)
        for row in ROWS + MORE_ROWS * options.all:
            if not is_wanted(f"{row.shape} {row.contender}"):
                continue
            shape = sized[row.shape]
            setting = Setting(shape, device, dtype, options.steps, scratch, corpus)
            seconds = min(seconds_left(), 60 * options.minutes / 3)  # A row that hangs leaves time for the others.
            outcomes[row.shape, row.contender] = outcome = _outcome(row, setting, seconds)
            cells = _cells(outcome, outcomes.get((row.shape, row.beside)), row, peak)
            print(f"| {row.shape}, {shape.rows} x {shape.length} | {row.contender} | {' | '.join(cells)} |", flush=True)
    raise SystemExit(any(str(outcome).startswith("failed") for outcome in outcomes.values()))


if __name__ == "__main__":
    main()
