"""The commands that build, list and remove token stores."""

import argparse
import contextlib
import datetime
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from rich.console import Console
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from datamodules.errors import MetalmError, printable
from datamodules.store.cache import CachedShard, cache_folder, list_entries, remove_unused
from metalm.endings import requeuing


def prepare(arguments: Sequence[str]) -> None:
    from datamodules.spec import SPLITS
    from datamodules.split import prepare_part
    from datamodules.store.executors import dask_executor, parse_part
    from metalm.run_config import RunConfig, add_checkpoint_option

    def options(parser: Any) -> None:
        add_checkpoint_option(parser)
        parser.add_argument("--scheduler", type=str | None, help="A Dask scheduler's address, as tcp://HOST:PORT.")
        parser.add_argument("--part", type=str | None, help="I/N: build only the share of job I in an array of N.")

    config = RunConfig("prepare", arguments, options)
    part = None if config.config.part is None else parse_part(config.config.part)
    scheduler = config.config.scheduler
    data = config.build("data")
    if all(source is None for source in data.sources.values()):
        raise MetalmError("There is no data. Set data.train.")
    with requeuing(is_a_rank=False), dask_executor(scheduler) if scheduler else contextlib.nullcontext() as executor:
        pipeline = data.new_pipeline(executor, part)
        if part is not None:
            prepare_part(pipeline.spec, pipeline.vocabulary, pipeline.builder, *part)
        else:
            for name in SPLITS:
                split = pipeline.split(name)
                if split is not None:
                    print(f"{name}: {len(split):,} examples, {split.table.total('text_tokens'):,} text tokens.")
                    for note in split.notes():
                        _say(f"  {note}")
    builder = pipeline.builder
    _say(f"Tokenised {len(builder.tokenised):,} of {len(builder.shards):,} shards. They are in {builder.cache}")


def cache(arguments: Sequence[str]) -> None:
    parser = argparse.ArgumentParser("metalm cache", description="List the token stores by source, with their sizes.")
    parser.add_argument("--cache_dir", help="The default is $METALM_CACHE, or ~/.cache/metalm.")
    parser.add_argument("--remove", action="store_true", help="Remove the stores that no running process uses.")
    parser.add_argument("--older_than", type=float, default=0, help="Keep those that were used within so many days.")
    options = parser.parse_args(arguments)
    folder = cache_folder(options.cache_dir)
    if options.remove:
        removed = remove_unused(folder, options.older_than)
        stores = sum(len(entry.folders) for entry in removed)
        _say(f"Removed {stores:,} stores, {decimal(sum(entry.bytes for entry in removed))}.")
    entries = list_entries(folder)
    if entries:
        Console().print(_table(entries))
    _say(f"{decimal(sum(entry.bytes for entry in entries))} in {folder}")


def _table(entries: Sequence[CachedShard]) -> Table:
    by_source = defaultdict(list)
    for entry in entries:
        by_source[entry.source].append(entry)
    table = Table("source", "stores", "size", "last used")
    table.columns[0].overflow = "fold"
    for source, stores in sorted(by_source.items()):
        last_used = datetime.datetime.fromtimestamp(max(entry.last_used for entry in stores))
        table.add_row(
            Text(printable(source)),
            f"{sum(len(entry.folders) for entry in stores):,}",
            decimal(sum(entry.bytes for entry in stores)),
            "in use" if any(entry.in_use for entry in stores) else f"{last_used:%Y-%m-%d %H:%M}",
        )
    return table


def _say(line: str) -> None:
    print(printable(line))
