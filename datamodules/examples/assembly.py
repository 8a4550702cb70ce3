"""Put examples together: BOS, prefix, text with tags, suffix, EOS. Conditions act here, and leave the order alone."""

import collections
import zlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from datamodules.draws import Purpose, uniform
from datamodules.examples.affixes import Affixes, Shown
from datamodules.examples.controls import Noise, Occurrence, Shuffled
from datamodules.examples.table import ExampleTable
from datamodules.kinds import Kind
from datamodules.metadata.config import MetadataConfig
from datamodules.store.metadata import GLOBAL
from datamodules.vocabulary import Vocabulary

# A token's code is its kind, with this added when it is a training target.
_TARGET = 8
_BOS = int(Kind.BOS)
_PREFIX = int(Kind.PREFIX)
_TAG = int(Kind.TAG)
_SUFFIX = int(Kind.SUFFIX)
_TEXT = Kind.TEXT + _TARGET
_EOS = Kind.EOS + _TARGET

# A row of the table as Python values, which are quicker to use one at a time than numpy's.
_Example = collections.namedtuple(
    "_Example",
    ["shard", "number", "epoch", "start", "ends", "value_at", "value_lengths", "presence", "tag_start", "tag_stop"],
)
# Some tokens, and the code that they all have.
_Part = tuple[np.ndarray, int]


class Assembled(NamedTuple):
    """Some examples, end to end."""

    tokens: np.ndarray
    kinds: np.ndarray
    is_target: np.ndarray
    lengths: np.ndarray  # [examples]


class Assembler:
    """The examples of one split, under one metadata configuration. Its methods take rows of `table`.

    `controlled_keys` are those that `noise` or `shuffled` replaces. The default is all.
    """

    def __init__(
        self,
        table: ExampleTable,
        affixes: Affixes,
        vocabulary: Vocabulary,
        config: MetadataConfig,
        seed: int,
        controlled_keys: Sequence[str] | None = None,
    ) -> None:
        self.table = table
        self.affixes = affixes
        self.config = config
        self._seed = seed
        self._bos = np.array([vocabulary.bos_id], np.int64)
        self._eos = np.array([vocabulary.eos_id], np.int64)
        keys = config.keys
        # By name, so that adding a key does not change another's draws.
        self._key_hashes = np.array([zlib.crc32(key.encode()) for key in keys], np.int64)
        self._dropout = np.array([config.dropout.get(key, 0.0) for key in keys])
        self._allowed = np.array([key not in config.leave_out for key in keys], bool)
        self._trained = np.array([key in config.train_on and config.condition == "real" for key in keys], bool)
        control: Noise | Shuffled | None = None
        if config.condition == "noise":
            control = Noise(vocabulary, seed)
        elif config.condition == "shuffled":
            control = Shuffled(table, keys, seed)
        self._controls = [control if controlled_keys is None or key in controlled_keys else None for key in keys]

    def drawn_lengths(self, examples: np.ndarray) -> np.ndarray:
        """How much of a row each example needs after its epoch's draws, under any condition."""
        drawn = self._drawn(examples)
        tags = (examples["tag_counts"] * drawn.keys).sum(axis=1)
        return examples["bare_length"] + self.affixes.budget(examples, drawn) + tags

    def target_count(self, examples: np.ndarray) -> int:
        """What `assemble` would mark as targets, without assembling."""
        count = (examples["stop"] - examples["start"] + examples["ends"]).sum()
        if self._trained.any():
            shown = self._shown(examples)
            entries = self.affixes.lengths(examples, shown).entries * (examples["presence"] == GLOBAL)
            count += ((entries + examples["tag_counts"] * shown.keys) * self._trained).sum()
        return int(count)

    def assemble(self, examples: np.ndarray) -> Assembled:
        shown = self._shown(examples)
        keep = np.asarray(shown.keys)
        affix = self.affixes.lengths(examples, shown)
        tag_counts = (examples["tag_counts"] * keep).sum(axis=1)
        texts = self.table.text(examples)
        columns = [examples[name].tolist() for name in _Example._fields]
        rows = map(_Example._make, zip(*columns, strict=True))
        entries = affix.entries.tolist()
        first = affix.first.tolist()

        parts: list[_Part] = [(self._bos[:0], _BOS)]  # An empty part, for the case that there are no examples.
        tagged: list[tuple[int, np.ndarray]] = []  # The index of each part that has tags, and its tokens' own codes.
        for index, example in enumerate(rows):
            prefix, suffix = self._entries(example, entries[index], first[index])
            parts += [(self._bos, _BOS), *prefix, (self.affixes.end[: affix.end[index]], _PREFIX)]
            body = texts[index]
            if tag_counts[index]:
                body, body_codes = self._with_tags(body, example, keep[index])
                tagged.append((len(parts), body_codes))
            parts += [(body, _TEXT), *suffix]
            if example.ends:
                parts.append((self._eos, _EOS))

        arrays, part_codes = zip(*parts, strict=True)
        sizes = np.fromiter(map(len, arrays), np.int64)
        codes = np.repeat(np.array(part_codes, np.uint8), sizes)
        starts = sizes.cumsum() - sizes
        for part, body_codes in tagged:
            codes[starts[part] : starts[part] + len(body_codes)] = body_codes
        lengths = 1 + affix.total + tag_counts + examples["stop"] - examples["start"] + examples["ends"]
        return Assembled(np.concatenate(arrays, dtype=np.int64), codes % _TARGET, codes >= _TARGET, lengths)

    def _drawn(self, examples: np.ndarray) -> Shown:
        """The metadata that `probability` and `dropout` keep. Rows have space for it under every condition."""
        has_metadata = np.ones(len(examples), bool)
        if self.config.probability < 1:
            draw = uniform(self._seed, Purpose.PROBABILITY, examples["epoch"], examples["number"])
            has_metadata = draw < self.config.probability
        keys = np.repeat(has_metadata[:, None], self.affixes.width, axis=1)
        if self.config.dropout:
            place = (examples["epoch"][:, None], examples["number"][:, None], self._key_hashes)
            keys &= uniform(self._seed, Purpose.DROPOUT, *place) >= self._dropout
        return Shown(keys, has_metadata)

    def _shown(self, examples: np.ndarray) -> Shown:
        """The drawn metadata, less what `leave_out` and the `absent` condition remove."""
        drawn = self._drawn(examples)
        is_present = self.config.condition != "absent"
        return Shown(drawn.keys & self._allowed & is_present, drawn.any & is_present)

    def _entries(self, example: Any, counts: list[int], first: list[bool]) -> tuple[list[_Part], list[_Part]]:
        """The heads and values of the prefix, and those of the suffix."""
        prefix: list[_Part] = []
        suffix: list[_Part] = []
        for key, count in enumerate(counts):
            if not count:
                continue
            presence = example.presence[key]
            in_suffix = self.affixes.in_suffix[key]
            code = _SUFFIX if in_suffix else _PREFIX
            if self._trained[key] and presence == GLOBAL:
                code += _TARGET
            head = self.affixes.heads[key][presence][first[key]][:count]
            value = self._value(example, key, count - len(head))
            affix = suffix if in_suffix else prefix
            affix.extend([(head, code), (value, code)])
        return prefix, suffix

    def _value(self, example: Any, key: int, count: int) -> np.ndarray:
        control = self._controls[key]
        if control and count:
            occurrence = Occurrence(key, local=False, number=example.number, start=example.start, epoch=example.epoch)
            return control.tokens(count, occurrence)
        start = example.value_at + sum(example.value_lengths[:key])
        return self.table.shards[example.shard].metadata["values"][start : start + count]

    def _with_tags(self, text: np.ndarray, example: Any, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A chunk's text tokens with the tags of the keys to `keep` among them, and each token's code."""
        store = self.table.shards[example.shard].metadata
        span = slice(example.tag_start, example.tag_stop)
        shown = keep[store["tag_keys"][span]]
        tags = store["tags"][span][shown]
        tag_slots = store["tag_slots"][span][shown]
        keys = store["tag_keys"][span][shown]
        for key, control in enumerate(self._controls):
            if control and key in keys:
                occurrence = Occurrence(
                    key, local=True, number=example.number, start=example.start, epoch=example.epoch
                )
                tags[keys == key] = control.tokens(int((keys == key).sum()), occurrence)
        # Each gap between text tokens has two slots: see `TagTokens`.
        text_tokens_before = tag_slots.astype(np.int64) // 2 - example.start
        places = text_tokens_before + np.arange(len(tags))
        codes = np.full(len(text) + len(tags), _TEXT, np.uint8)
        codes[places] = _TAG + _TARGET * self._trained[keys]
        tokens = np.empty(len(codes), np.int64)
        tokens[places] = tags
        tokens[codes == _TEXT] = text
        return tokens, codes
