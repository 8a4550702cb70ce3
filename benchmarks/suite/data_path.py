"""From files to batches, beside the tokenizer alone."""

import json
import tempfile
from pathlib import Path

import orjson
from transformers import AutoTokenizer

from benchmarks.suite.measure import Bench, Result, lines, now
from datamodules.metadata.document import read_document
from datamodules.metadata.render import ordered_tags
from metalm import MetadataConfig, MetadataDataModule
from metalm.annotate.command import annotate

_TOKENIZER = "distilbert/distilgpt2"


def _source(bench: Bench, html: bool) -> Path:
    if not html:
        return bench.data / "corpus/train.jsonl.gz"
    if not (path := bench.scratch / "pages.jsonl.gz").exists():
        annotate(bench.data / "html/pages.jsonl.gz", path)
    return path


def _module(bench: Bench, html: bool, cache: Path | str) -> MetadataDataModule:
    metadata = MetadataConfig(keys=["url", "title", "html"] if html else ["url", "title"])
    source = _source(bench, html)
    return MetadataDataModule(source, tokenizer=_TOKENIZER, metadata=metadata, cache_dir=cache, validation_fraction=0)


def bare_tokenizer(bench: Bench, html: bool) -> Result:
    """The texts are already in memory, and the ids are never taken out."""
    texts = [json.loads(line)["text"] for line in lines(_source(bench, html))]
    tokenizer = AutoTokenizer.from_pretrained(_TOKENIZER).backend_tokenizer
    start = now(bench)
    tokens = sum(map(len, tokenizer.encode_batch_fast(texts, add_special_tokens=False)))
    return Result(tokens / (now(bench) - start))


def libraries_alone(bench: Bench) -> Result:
    """No work on spans: unpack and parse, and then tokenise the text and each distinct tag."""
    source, tokenizer = _source(bench, html=True), AutoTokenizer.from_pretrained(_TOKENIZER).backend_tokenizer
    config = MetadataConfig(keys=["html"])
    documents = (read_document(record, record["text"], config) for record in map(json.loads, lines(source)))
    tags = list({text for document in documents for text in ordered_tags(document, config).texts})
    start = now(bench)
    texts = [orjson.loads(line)["text"] for line in lines(source)]
    encoded = tokenizer.encode_batch_fast(texts + tags, add_special_tokens=False)
    return Result(sum(map(len, encoded[: len(texts)])) / (now(bench) - start))


def preparation(bench: Bench, html: bool) -> Result:
    """Read, tokenise, store, cut and plan, up to the first batch. Loading the tokenizer is left out on both sides."""
    with tempfile.TemporaryDirectory(dir=bench.scratch) as cache:
        data = _module(bench, html, cache)
        data.vocabulary.encode([""])
        start = now(bench)
        loader = data.train_dataloader()
        next(iter(loader))
        return Result(data.pipeline.required_split("train").table.total("text_tokens") / (now(bench) - start))


def fill_the_cache(bench: Bench) -> Result:
    _module(bench, False, bench.scratch / "cache").setup()
    return Result(0)


def warm_start(bench: Bench) -> Result:
    """Seconds from nothing to the first batch, loading the tokenizer included."""
    start = now(bench)
    data = _module(bench, False, bench.scratch / "cache")
    data.setup()
    data.describe()
    next(iter(data.train_dataloader()))
    return Result(now(bench) - start)


def loading(bench: Bench) -> Result:
    loader = _module(bench, False, bench.scratch / "cache").train_dataloader()
    start = now(bench)
    tokens = sum(batch.info.text_tokens for batch in loader)
    return Result(tokens / (now(bench) - start))
