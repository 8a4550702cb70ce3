"""Entity spans from a Hugging Face token-classification model."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from datamodules.errors import MetalmError

_MAX_WINDOW = 512
# A label such as B-LOC. The letter places a word in its entity: Begin, Inside, End or Last, Single or Unit.
_SCHEME = re.compile(r"([BIESLU])[-_](.+)")
# Thai and Lao, then Japanese and Chinese: scripts in which an entity can end between any two characters.
_UNSPACED = re.compile("[\u0e00-\u0eff\u2e80-\u9fff]")


class Labelled(NamedTuple):
    """A token, a word or an entity, by its offsets in code points."""

    start: int
    end: int
    label: str
    score: float


class _Window(NamedTuple):
    """A stretch of one text that the model reads at once."""

    text_index: int
    start: int  # Its first token's position in the text.
    kept: range  # The positions in the text that take their labels from this window.
    input_ids: list[int]  # With the special tokens around them.


class EntityLabeller:
    """Labels texts of any length, in overlapping windows."""

    def __init__(self, name: str, device: str, batch_size: int) -> None:
        import torch
        from transformers import AutoModelForTokenClassification, AutoTokenizer

        try:
            self._tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
            model, loading = AutoModelForTokenClassification.from_pretrained(
                name, trust_remote_code=False, use_safetensors=True, output_loading_info=True
            )
        except (OSError, ValueError) as error:
            raise MetalmError(
                f"entity_model: cannot load {name!r}: {str(error).strip().splitlines()[0]} "
                "Give the Hub name or folder of a token-classification model with safetensors weights."
            ) from error
        # transformers would give such a model a random head, and it would label at random.
        if loading["missing_keys"]:
            raise MetalmError(
                f"entity_model: {name!r} has no trained token-classification head. Try dslim/bert-base-NER."
            )
        if not self._tokenizer.is_fast:
            raise MetalmError(f"entity_model: the tokenizer of {name!r} gives no offsets. Choose another model.")
        if device == "auto":
            device = "cuda" if torch.cuda.is_available() else "cpu"
        try:
            self._model = model.to(device).eval()
        except (RuntimeError, AssertionError, ImportError) as error:
            raise MetalmError(f"device: {device!r} cannot be used here: {error}. Try cpu.") from error
        self._batch_size = batch_size
        # RoBERTa and its kin spend two positions on padding.
        positions = getattr(model.config, "max_position_embeddings", None) or _MAX_WINDOW + 2
        self._window = min(self._tokenizer.model_max_length, positions - 2, _MAX_WINDOW)
        self._overlap = self._window // 8 * 2

    def label(self, texts: Sequence[str]) -> list[list[Labelled]]:
        """The entities of each text, in order."""
        encoded = self._tokenizer(list(texts), add_special_tokens=False, split_special_tokens=True, verbose=False)
        before, after = self._special_tokens()
        length = self._window - len(before) - len(after)
        windows = [
            _Window(index, start, kept, before + ids[start : start + length] + after)
            for index, ids in enumerate(encoded["input_ids"])
            for start, kept in plan_windows(len(ids), length, self._overlap)
        ]
        windows.sort(key=lambda window: len(window.input_ids))
        predicted = [[("O", 0.0)] * len(ids) for ids in encoded["input_ids"]]
        for first in range(0, len(windows), self._batch_size):
            batch = windows[first : first + self._batch_size]
            rows = self._predict([window.input_ids for window in batch])
            for window, row in zip(batch, rows, strict=True):
                kept = window.kept
                shift = len(before) - window.start
                predicted[window.text_index][kept.start : kept.stop] = row[kept.start + shift : kept.stop + shift]
        entities = []
        for text, encoding, row in zip(texts, encoded.encodings, predicted, strict=True):
            tokens = (
                Labelled(start, end, label, score)
                for (start, end), (label, score) in zip(encoding.offsets, row, strict=True)
            )
            entities.append(list(group_entities(text, tokens)))
        return entities

    def _special_tokens(self) -> tuple[list[int], list[int]]:
        """What the tokenizer puts before and after a text, such as [CLS] and [SEP]."""
        sample = self._tokenizer("a")
        inside = [index for index, sequence in enumerate(sample.sequence_ids()) if sequence is not None]
        return sample["input_ids"][: inside[0]], sample["input_ids"][inside[-1] + 1 :]

    def _predict(self, rows: list[list[int]]) -> list[list[tuple[str, float]]]:
        import torch

        width = max(map(len, rows))
        pad = self._tokenizer.pad_token_id or 0
        inputs: dict[str, Any] = {
            "input_ids": [row + [pad] * (width - len(row)) for row in rows],
            "attention_mask": [[1] * len(row) + [0] * (width - len(row)) for row in rows],
        }
        with torch.inference_mode():
            tensors = {name: torch.tensor(values, device=self._model.device) for name, values in inputs.items()}
            scores, labels = self._model(**tensors).logits.float().softmax(-1).max(-1)
        names = self._model.config.id2label
        return [
            [(names[label], score) for label, score in zip(row_labels, row_scores, strict=True)]
            for row_labels, row_scores in zip(labels.tolist(), scores.tolist(), strict=True)
        ]


def plan_windows(count: int, length: int, overlap: int) -> Iterator[tuple[int, range]]:
    """Each window's first token, and the tokens whose labels it decides: those that it sees in the most context.

    >>> list(plan_windows(10, length=6, overlap=2))
    [(0, range(0, 5)), (4, range(5, 10))]
    """
    start = 0
    decided = 0
    while decided < count:
        stop = count if start + length >= count else start + length - overlap // 2
        yield start, range(decided, stop)
        start += length - overlap
        decided = stop


def group_entities(text: str, tokens: Iterable[Labelled]) -> Iterator[Labelled]:
    """Join words into entities, for the BIO, BIOES and BILOU schemes and for bare labels."""
    words: list[Labelled] = []
    kind = ""
    for word in _words(text, tokens):
        scheme = _SCHEME.fullmatch(word.label)
        position = scheme[1] if scheme else "I"
        label = scheme[2] if scheme else word.label
        if words and (label != kind or position in "BSU" or "\n" in text[words[-1].end : word.start]):
            yield _entity(words, kind)
            words = []
        if label != "O":
            words.append(word)
            kind = label
        if words and position in "ELSU":
            yield _entity(words, kind)
            words = []
    if words:
        yield _entity(words, kind)


def _entity(words: list[Labelled], label: str) -> Labelled:
    return Labelled(words[0].start, words[-1].end, label, sum(word.score for word in words) / len(words))


def _words(text: str, tokens: Iterable[Labelled]) -> Iterator[Labelled]:
    """A word takes the label of its first piece, which is the one that such models are trained on."""
    word = None
    for token in tokens:
        start = token.end - len(text[token.start : token.end].lstrip())
        if start >= token.end:
            continue
        if word and (start < word.end or (start == word.end and _is_inside_word(text[start - 1 : start + 1]))):
            word = word._replace(end=token.end)
            continue
        if word:
            yield word
        word = token._replace(start=start)
    if word:
        yield word


def _is_inside_word(pair: str) -> bool:
    return pair.isalnum() and not _UNSPACED.search(pair)
