"""Entity spans from a Hugging Face token-classification model."""

import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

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

    def label(self, texts: Sequence[str]) -> list[list[Labelled]]:
        """The entities of each text, in order."""
        import torch

        # Neighbouring windows share two margins. A token takes its label from the one that sees more around it.
        margin = self._window // 8
        windows = self._tokenizer(
            list(texts),
            truncation=True,
            max_length=self._window,
            stride=2 * margin,
            return_overflowing_tokens=True,
            split_special_tokens=True,
        )
        owners = windows["overflow_to_sample_mapping"]
        order = sorted(range(len(owners)), key=lambda window: len(windows[window]))
        names = self._model.config.id2label
        labelled: dict[int, list[Labelled]] = {}
        for first in range(0, len(order), self._batch_size):
            batch = order[first : first + self._batch_size]
            rows = [torch.tensor(windows[window].ids, device=self._model.device) for window in batch]
            input_ids = torch.nn.utils.rnn.pad_sequence(rows, True, self._tokenizer.pad_token_id or 0)
            attention_mask = torch.nn.utils.rnn.pad_sequence([torch.ones_like(row) for row in rows], True)
            with torch.inference_mode():
                scores, labels = (
                    self._model(input_ids, attention_mask=attention_mask).logits.float().softmax(-1).max(-1)
                )
            for window, row_labels, row_scores in zip(batch, labels.tolist(), scores.tolist(), strict=True):
                encoding = windows[window]
                tokens = zip(encoding.sequence_ids, encoding.offsets, row_labels, row_scores, strict=False)
                labelled[window] = [
                    Labelled(start, end, names[label], score)
                    for sequence, (start, end), label, score in tokens
                    if sequence is not None  # Those such as [CLS] belong to no text.
                ]
        by_text: list[list[Labelled]] = [[] for _ in texts]
        for window, owner in enumerate(owners):
            so_far = by_text[owner]
            shared = margin if so_far else 0
            so_far[len(so_far) - shared :] = labelled[window][shared:]
        return [list(group_entities(text, pieces)) for text, pieces in zip(texts, by_text, strict=True)]


def group_entities(text: str, tokens: Iterable[Labelled]) -> Iterator[Labelled]:
    """Join words into entities, for the BIO, BIOES and BILOU schemes and for bare labels."""
    words: list[Labelled] = []
    entity_label = ""
    for word in _words(text, tokens):
        scheme = _SCHEME.fullmatch(word.label)
        position = scheme[1] if scheme else "I"
        label = scheme[2] if scheme else word.label
        if words and (label != entity_label or position in "BSU" or "\n" in text[words[-1].end : word.start]):
            yield _entity(words, entity_label)
            words = []
        if label != "O":
            words.append(word)
            entity_label = label
        if words and position in "ELSU":
            yield _entity(words, entity_label)
            words = []
    if words:
        yield _entity(words, entity_label)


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
