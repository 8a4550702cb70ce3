"""How fast one core turns raw HTML into text, a title and tag spans.

    python benchmarks/html_extraction.py pages.jsonl.gz

The source is any that metalm reads, with an `html` field. Rates are megabytes of UTF-8 HTML per second of CPU
time, so that other work on the machine matters less. The target for extraction is 5 MB/s.
"""

import argparse
import statistics
import tempfile
import time
from collections.abc import Callable

from datamodules.read.reader import read_records
from datamodules.read.records import Record
from metalm.annotate.command import annotate
from metalm.annotate.markup import extract


def report(name: str, work: Callable[[], object], megabytes: float, repeats: int) -> None:
    rates = []
    for _ in range(repeats):
        start = time.process_time()
        work()
        rates.append(megabytes / (time.process_time() - start))
    print(
        f"{name:<28} {statistics.median(rates):5.1f} MB/s (median of {repeats}; {min(rates):.1f} to {max(rates):.1f})"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("source", help="records with an html field")
    parser.add_argument("--repeats", type=int, default=5)
    arguments = parser.parse_args()

    records = read_records(arguments.source, expected=["html"])
    pages = [record.fields["html"] for record in records if isinstance(record, Record)]
    megabytes = sum(len(page.encode()) for page in pages) / 1e6

    def count_tags() -> int:
        return sum(len(extract(page).tags) for page in pages)

    print(f"{len(pages):,} pages, {megabytes:.1f} MB, {count_tags():,} tag spans")
    report("extraction", count_tags, megabytes, arguments.repeats)
    with tempfile.TemporaryDirectory() as folder:
        output = f"{folder}/annotated.jsonl"
        report("annotate, file to file", lambda: annotate(arguments.source, output), megabytes, arguments.repeats)


if __name__ == "__main__":
    main()
