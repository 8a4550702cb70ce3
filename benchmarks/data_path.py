"""Preparation beside the bare tokenizer, the start of a run at two sizes, and the loader alone.

    python benchmarks/data_path.py DATA

The corpus is repeated up to each size, with a number before each text. Each measurement has a new process. Private
memory is what Linux counts as anonymous, so not the mapped stores.
"""

import argparse
import gzip
import itertools
import logging
import multiprocessing
import shutil
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np
import orjson
import psutil

GPT2 = "distilbert/distilgpt2"
SMOLLM2 = "HuggingFaceTB/SmolLM2-135M"
KEYS = ["url", "title"]
ROWS = ("gpt2", "smollm2", "html", "start", "loader", "document")


def in_a_new_process(function: Callable[..., Any], *arguments: Any) -> Any:
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["datamodules.tasks.causal", "transformers.models.auto.tokenization_auto"])
    with ProcessPoolExecutor(1, context) as pool:
        return pool.submit(function, *arguments).result()


def read(path: Path) -> list[dict[str, Any]]:
    with gzip.open(path) if path.suffix == ".gz" else path.open("rb") as file:
        return [orjson.loads(line) for line in file]


def repeated(records: list[dict[str, Any]], megabytes: float) -> Iterator[bytes]:
    """Spans keep their places, since a text that has any gets its number at the end."""
    size = 0
    for number, record in enumerate(itertools.cycle(records)):
        text = f"{record['text']} {number}" if "metadata" in record else f"{number} {record['text']}"
        line = orjson.dumps(record | {"text": text}) + b"\n"
        size += len(line)
        yield line
        if size >= megabytes * 1e6:
            return


def write(path: Path, lines: Iterable[bytes]) -> Path:
    if not path.exists():
        with path.open("wb") as file:
            file.writelines(lines)
    return path


class PeakMemory:
    """The most private memory that this process and its children add while it is entered."""

    def __enter__(self) -> "PeakMemory":
        self.before = self.peak = self._now()
        self._done = threading.Event()
        self._watcher = threading.Thread(target=self._watch)
        self._watcher.start()
        return self

    def __exit__(self, *_: Any) -> None:
        self._done.set()
        self._watcher.join()
        self.peak = max(self.peak, self._now())

    def _watch(self) -> None:
        while not self._done.wait(0.1):
            self.peak = max(self.peak, self._now())

    def _now(self) -> float:
        total = 0
        for process in (psutil.Process(), *psutil.Process().children()):
            try:
                memory = process.memory_info()
            except psutil.NoSuchProcess:
                continue
            total += memory.rss - memory.shared
        return total / 1e6


def module(source: Any, tokenizer: str, keys: list[str], cache: Path, **settings: Any) -> Any:
    """With its tokenizer loaded, which neither side is timed for."""
    from metalm import MetadataDataModule

    logging.disable(logging.INFO)
    data = MetadataDataModule(source, tokenizer=tokenizer, metadata={"keys": keys}, cache_dir=cache, **settings)
    data.vocabulary.encode([""])
    return data


def bare_rate(source: Path, tokenizer: str, megabytes: float) -> float:
    """Tokens a second on all cores. The texts are already in memory, and the ids are never taken out."""
    from transformers import AutoTokenizer

    backend = AutoTokenizer.from_pretrained(tokenizer).backend_tokenizer
    texts = []
    size = 0
    with source.open("rb") as file:
        for line in file:
            texts.append(orjson.loads(line)["text"])
            size += len(texts[-1])
            if size >= megabytes * 1e6:
                break
    batches = [texts[first : first + 2000] for first in range(0, len(texts), 2000)]
    start = time.perf_counter()
    tokens = sum(sum(map(len, backend.encode_batch_fast(batch, add_special_tokens=False))) for batch in batches)
    return tokens / (time.perf_counter() - start)


def to_first_batch(source: Path, tokenizer: str, keys: list[str], cache: Path) -> tuple[int, float, float]:
    data = module(source, tokenizer, keys, cache, validation_fraction=0)
    with PeakMemory() as memory:
        start = time.perf_counter()
        data.setup()
        next(iter(data.train_dataloader()))
        seconds = time.perf_counter() - start
    return data.pipeline.split("train").table.total("text_tokens"), seconds, memory.peak - memory.before


def preparation(name: str, source: Path, tokenizer: str, keys: list[str], options: argparse.Namespace) -> None:
    """The bare tokenizer is timed before and after each round, since a machine's speed drifts."""
    cache = source.parent / "cache"
    before = in_a_new_process(bare_rate, source, tokenizer, options.peer_megabytes)
    for _ in range(options.rounds):
        shutil.rmtree(cache, ignore_errors=True)
        tokens, seconds, memory = in_a_new_process(to_first_batch, source, tokenizer, keys, cache)
        after = in_a_new_process(bare_rate, source, tokenizer, options.peer_megabytes)
        bare = (before + after) / 2
        before = after
        print(
            f"{name}: {tokens:,} tokens in {seconds:.1f} s, {tokens / seconds:,.0f} a second, {memory:,.0f} MB added; "
            f"bare {bare:,.0f} a second; {tokens / seconds / bare:.2f}x"
        )


def short_chunks(source: Path) -> Any:
    """Rows this short make ten million chunks of a gigabyte."""
    return module(source, GPT2, [], source.parent / "cache", seq_len=22, batch_size=64)


def late_state(source: Path) -> tuple[int, dict[str, Any]]:
    """The chunks, and the state 1,000 steps into the hundredth epoch."""
    data = short_chunks(source)
    data.setup()
    loader = data.train_dataloader()
    loader.set_epoch(99)
    for _ in itertools.islice(loader, 1000):
        pass
    return len(data.pipeline.split("train")), data.state_dict()


def warm_start(source: Path, state: dict[str, Any]) -> tuple[float, float, float]:
    data = short_chunks(source)
    with PeakMemory() as memory:
        start = time.perf_counter()
        data.setup()
        data.load_state_dict(state)
        next(iter(data.train_dataloader()))
        seconds = time.perf_counter() - start
    return seconds, memory.peak - memory.before, memory.peak


def starts(sources: list[Path]) -> None:
    chunks, states = zip(*(in_a_new_process(late_state, source) for source in sources), strict=True)
    for name, own_states in (("warm start", [{}, {}]), ("resume", states)):
        pairs = list(zip(sources, own_states, strict=True))
        rounds = [[in_a_new_process(warm_start, *pair) for pair in pairs] for _ in range(5)]
        small, large = np.median(rounds, axis=0)
        print(
            f"{name}, {chunks[0]:,} and {chunks[1]:,} chunks: {small[0]:.2f} and {large[0]:.2f} s, "
            f"{large[0] / small[0]:.2f}x; {small[1]:.0f} and {large[1]:.0f} MB added; "
            f"{small[2]:.0f} and {large[2]:.0f} MB in all, {large[2] / small[2]:.2f}x"
        )


def loading(source: Path | None, mixture: dict[str, Any] | None, cache: Path) -> str:
    data = module(source, GPT2, KEYS, cache, mixture=mixture, validation_fraction=0)
    data.setup()
    start = time.perf_counter()
    infos = [batch.info for batch in data.train_dataloader(max_steps=5000)]
    rate = sum(info.text_tokens for info in infos) / (time.perf_counter() - start)
    padding = sum(info.padding for info in infos) / sum(info.positions for info in infos)
    return f"{rate:,.0f} tokens a second over {len(infos):,} batches of 8 x 512, padding {padding:.2%}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with corpus/ and html/")
    parser.add_argument("--only", nargs="+", choices=ROWS, default=ROWS)
    parser.add_argument("--megabytes", type=float, default=1000, help="of JSON Lines, in one file")
    parser.add_argument("--peer_megabytes", type=float, default=20, help="of text, that the bare tokenizer is timed on")
    parser.add_argument("--rounds", type=int, default=1, help="of each preparation")
    options = parser.parse_args()
    records = read(options.data / "corpus/train.jsonl.gz")
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)

        def corpus(megabytes: float = options.megabytes) -> Path:
            return write(scratch / f"{megabytes}.jsonl", repeated(records, megabytes))

        for name, tokenizer in (("gpt2", GPT2), ("smollm2", SMOLLM2)):
            if name in options.only:
                preparation(name, corpus(), tokenizer, KEYS, options)
        if "html" in options.only:
            from metalm.annotate.command import annotate

            annotate(options.data / "html/pages.jsonl.gz", scratch / "pages.jsonl")
            pages = write(scratch / "html.jsonl", repeated(read(scratch / "pages.jsonl"), options.megabytes))
            preparation("html", pages, GPT2, [*KEYS, "html"], options)
        if "start" in options.only:
            starts([corpus(options.megabytes / 100), corpus()])
        if "loader" in options.only:
            parts = [write(scratch / f"part-{n}.jsonl", repeated(records[n::10], 20)) for n in range(10)]
            mixture = {f"source {n}": {"source": part, "weight": n + 1} for n, part in enumerate(parts)}
            print("loader, one source:", in_a_new_process(loading, corpus(), None, scratch / "cache"))
            print("loader, ten sources:", in_a_new_process(loading, None, mixture, scratch / "cache"))
        if "document" in options.only:
            text = "\n".join(orjson.loads(line)["text"] for line in repeated(records, 100))
            long = write(scratch / "long.jsonl", [orjson.dumps({"text": text})])
            tokens, seconds, memory = in_a_new_process(to_first_batch, long, GPT2, [], scratch / "cache")
            print(f"one document of 100 MB: {tokens:,} tokens in {seconds:.1f} s, {memory:,.0f} MB added")


if __name__ == "__main__":
    main()
