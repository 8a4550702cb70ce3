"""Split the corpus into the paragraphs that the recipe `source_study` trains on."""

import argparse
import gzip
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

# Long documents would otherwise make up most of the validation text.
MOST_PER_DOCUMENT = {"train": None, "validation": 8}


def paragraphs(path: Path, most_per_document: int | None) -> Iterator[dict[str, Any]]:
    """Each paragraph of 101 to 499 characters, with its document's other fields."""
    with gzip.open(path, "rt", encoding="utf-8", newline="\n") as file:
        for document in map(json.loads, file):
            texts = [text for text in document["text"].split("\n\n") if 100 < len(text) < 500]
            for text in texts[:most_per_document]:
                yield document | {"text": text}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder with corpus/")
    parser.add_argument("output", type=Path, help="a folder for train.jsonl and validation.jsonl")
    options = parser.parse_args()
    options.output.mkdir(parents=True, exist_ok=True)
    for split, most in MOST_PER_DOCUMENT.items():
        lines = [json.dumps(record) + "\n" for record in paragraphs(options.data / f"corpus/{split}.jsonl.gz", most)]
        (options.output / f"{split}.jsonl").write_text("".join(lines), encoding="utf-8")
        print(f"{split}: {len(lines):,} paragraphs")


if __name__ == "__main__":
    main()
