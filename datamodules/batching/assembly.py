"""Put examples together: BOS, prefix, text with tags, suffix, EOS. Conditions act here, and leave the order alone."""

import collections
import copy
import dataclasses
import functools
import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from datamodules.batches import Kind
from datamodules.batching.draws import Purpose, generator, uniform
from datamodules.errors import MetalmError
from datamodules.metadata.config import MetadataConfig
from datamodules.store.cutting import Affixes, Shown
from datamodules.store.examples import ExampleTable
from datamodules.store.metadata import GLOBAL, LOCAL
from datamodules.store.vocabulary import Vocabulary

_TRIES = 16
_TRIES_FOR_A_WHOLE_VALUE = 64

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


class Occurrence(NamedTuple):
    """One key's value, or its tags, in one chunk."""

    key: int
    local: bool
    number: int  # The document's.
    start: int
    epoch: int


class WholeValues(NamedTuple):
    """`shuffled` writes a donor's whole value, so the donor must be one whose value the example has space for.

    If no longer value fitted, the donor's would tell how long the real one is. So where rows can be widened, an example
    `may_grow` by a quarter, up to `seq_len`.
    """

    seq_len: int
    may_grow: bool

    def growth(self, packed_lengths: np.ndarray, lengths: np.ndarray) -> np.ndarray:
        return np.clip(self.seq_len - lengths, 0, packed_lengths // 4) * self.may_grow


class _WeightedSource(NamedTuple):
    weight: float
    first_document: int  # Its index in the split.
    documents: int


class NoiseTokens:
    """Random ordinary tokens, new for each chunk and epoch."""

    def __init__(self, vocabulary: Vocabulary, seed: int) -> None:
        self._ordinary = np.setdiff1d(np.arange(vocabulary.size), vocabulary.special_ids)
        self._seed = seed

    def tokens(self, count: int, occurrence: Occurrence) -> np.ndarray:
        rng = generator(
            self._seed,
            Purpose.NOISE,
            occurrence.epoch,
            occurrence.number,
            occurrence.start,
            occurrence.key,
            occurrence.local,
        )
        return self._ordinary[rng.integers(len(self._ordinary), size=count)]


class Shuffled:
    """Another document's tokens for the same key. The donor is of the same split."""

    def __init__(self, table: ExampleTable, keys: list[str], seed: int) -> None:
        self._shards = table.shards
        self._keys = keys
        self._seed = seed
        self._starts = np.cumsum([0, *(shard.examples.length("documents") for shard in table.shards)])
        self._mixture = None if table.weights is None else self._sources_in_use(table.weights)
        self._holders: dict[tuple[int, bool], np.ndarray] = {}

    def whole_value(self, most: int, occurrence: Occurrence) -> np.ndarray:
        """A value of up to `most` tokens. Where hardly any document has so short a one, a longer one is cut."""
        # Every key tries the same candidates, so that a document gets one donor wherever that is possible.
        for draw in _draws(self._seed, occurrence.epoch, occurrence.number):
            number, tokens = self._donor(self._candidate(draw), occurrence.key, local=False)
            if number != occurrence.number and 0 < len(tokens) <= most:
                return tokens
        return self.tokens(most, occurrence)

    def tokens(self, count: int, occurrence: Occurrence) -> np.ndarray:
        """Cut or repeated to `count`, as tags must be to keep their places."""
        draws = _draws(self._seed, occurrence.epoch, occurrence.number)[:_TRIES]
        for draw in draws:
            number, tokens = self._donor(self._candidate(draw), occurrence.key, occurrence.local)
            if number != occurrence.number and len(tokens):
                return np.resize(tokens, count)
        holders = self._holders_of(occurrence.key, occurrence.local)
        others = holders["candidate"][holders["number"] != occurrence.number]
        if not len(others):
            raise MetalmError(
                f"The shuffled condition needs a second document with {self._keys[occurrence.key]!r} in each split. "
                "Add documents, or remove the key from data.metadata.keys."
            )
        _, tokens = self._donor(int(others[int(draws[0] * len(others))]), occurrence.key, occurrence.local)
        return np.resize(tokens, count)

    def _sources_in_use(self, weights: Sequence[float]) -> list[_WeightedSource]:
        sources = [shard.source for shard in self._shards]
        edges = self._starts[np.searchsorted(sources, range(len(weights) + 1))].tolist()
        return [
            _WeightedSource(weight, first, stop - first)
            for weight, (first, stop) in zip(weights, itertools.pairwise(edges), strict=True)
            if weight
        ]

    def _candidate(self, draw: float) -> int:
        """The index in the split of the document that a draw picks. A mixture's sources are picked by their weights."""
        if self._mixture is None:
            return int(draw * self._starts[-1])
        for source in self._mixture:
            if draw < source.weight:
                within = int(draw / source.weight * source.documents)
                return source.first_document + min(within, source.documents - 1)
            draw -= source.weight
        return source.first_document  # Reached only if rounding leaves the weights' sum below 1.

    def _donor(self, candidate: int, key: int, local: bool) -> tuple[int, np.ndarray]:
        """The number of the split's document at this place, and its tokens for a key."""
        index = int(self._starts.searchsorted(candidate, side="right")) - 1
        shard = self._shards[index]
        document = int(shard.examples["documents"][candidate - self._starts[index]])
        number = shard.first_number + document
        if not local:
            return number, shard.metadata.item("values", document * len(self._keys) + key)
        first, last = shard.metadata["tags_offsets"][document : document + 2]
        return number, shard.metadata["tags"][first:last][shard.metadata["tag_keys"][first:last] == key]

    def _holders_of(self, key: int, local: bool) -> np.ndarray:
        """All documents that have a key. This pass over the split is needed only when the random tries find none."""
        if (key, local) not in self._holders:
            holders = []
            for start, shard in zip(self._starts.tolist(), self._shards, strict=False):
                presence = shard.metadata["presence"][shard.examples["documents"] * len(self._keys) + key]
                wanted = LOCAL if local else GLOBAL
                for candidate in start + np.flatnonzero(presence == wanted):
                    number, tokens = self._donor(int(candidate), key, local)
                    if len(tokens):
                        holders.append((candidate, number))
            self._holders[key, local] = np.array(holders, [("candidate", "i8"), ("number", "i8")])
        return self._holders[key, local]


@functools.lru_cache(maxsize=8)
def _draws(seed: int, epoch: int, number: int) -> list[float]:
    return generator(seed, Purpose.DONOR, epoch, number).random(_TRIES_FOR_A_WHOLE_VALUE).tolist()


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
        whole_values: WholeValues | None = None,
    ) -> None:
        self.whole_values = whole_values if config.condition == "shuffled" else None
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
        self.trained = np.array([key in config.train_on and config.condition == "real" for key in keys], bool)
        control: NoiseTokens | Shuffled | None = None
        if config.condition == "noise":
            control = NoiseTokens(vocabulary, seed)
        elif config.condition == "shuffled":
            control = Shuffled(table, keys, seed)
        self.controls = [control if controlled_keys is None or key in controlled_keys else None for key in keys]

    def drawn_lengths(self, examples: np.ndarray) -> np.ndarray:
        """How much of a row each example needs after its epoch's draws, under any condition."""
        drawn = self.drawn(examples)
        tags = (examples["tag_counts"] * drawn.keys).sum(axis=1)
        return examples["bare_length"] + self.affixes.budget(examples, drawn) + tags

    def full_lengths(self, examples: np.ndarray) -> np.ndarray:
        """As `drawn_lengths`, if all metadata is drawn."""
        undrawn = copy.copy(self)
        undrawn.config = dataclasses.replace(self.config, probability=1.0, dropout={})
        return undrawn.drawn_lengths(examples)

    def shown_lengths(self, examples: np.ndarray) -> np.ndarray:
        """Each example's tokens under this condition. A shuffled value counts as long as the real one."""
        shown = self.shown(examples)
        tags = (examples["tag_counts"] * shown.keys).sum(axis=1)
        return examples["bare_length"] + self.affixes.lengths(examples, shown).total + tags

    def target_count(self, examples: np.ndarray) -> int:
        """What `assemble` would mark as targets, without assembling."""
        count = (examples["stop"] - examples["start"] + examples["ends"]).sum()
        if self.trained.any():
            shown = self.shown(examples)
            entries = self.affixes.lengths(examples, shown).entries * (examples["presence"] == GLOBAL)
            count += ((entries + examples["tag_counts"] * shown.keys) * self.trained).sum()
        return int(count)

    def assemble(self, examples: np.ndarray) -> Assembled:
        shown = self.shown(examples)
        keep = np.asarray(shown.keys)
        as_written, donated = self._with_donors(examples, keep)
        affix = self.affixes.lengths(as_written, shown)
        tag_counts = (examples["tag_counts"] * keep).sum(axis=1)
        texts = self.table.text(examples)
        columns = [examples[name].tolist() for name in _Example._fields]
        rows = map(_Example._make, zip(*columns, strict=True))
        entries = affix.entries.tolist()
        first = affix.first.tolist()

        parts: list[_Part] = [(self._bos[:0], _BOS)]  # An empty part, for the case that there are no examples.
        tagged: list[tuple[int, np.ndarray]] = []  # The index of each part that has tags, and its tokens' own codes.
        for index, example in enumerate(rows):
            prefix, suffix = self._entries(example, entries[index], first[index], donated[index])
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

    def drawn(self, examples: np.ndarray) -> Shown:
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

    def shown(self, examples: np.ndarray) -> Shown:
        """The drawn metadata, less what `leave_out` and the `absent` condition remove."""
        drawn = self.drawn(examples)
        is_present = self.config.condition != "absent"
        return Shown(drawn.keys & self._allowed & is_present, drawn.any & is_present)

    def _with_donors(self, examples: np.ndarray, keep: np.ndarray) -> tuple[np.ndarray, list[dict[int, np.ndarray]]]:
        """The examples with the lengths of their shuffled values, and for each example those values by key."""
        donated: list[dict[int, np.ndarray]] = [{} for _ in examples]
        if self.whole_values is None:
            return examples, donated
        spare = self.whole_values.growth(examples["full_length"], self.drawn_lengths(examples))
        examples = examples.copy()
        lengths = examples["value_lengths"]
        for index, key in np.argwhere(keep & (examples["presence"] == GLOBAL) & (lengths > 0)).tolist():
            control = self.controls[key]
            if isinstance(control, Shuffled):
                number, start, epoch = examples[["number", "start", "epoch"]][index].tolist()
                space = int(lengths[index, key] + spare[index])
                value = control.whole_value(space, Occurrence(key, False, number, start, epoch))
                donated[index][key] = value
                lengths[index, key] = len(value)
                spare[index] = space - len(value)
        return examples, donated

    def _entries(
        self, example: _Example, counts: list[int], first: list[bool], donated: Mapping[int, np.ndarray]
    ) -> tuple[list[_Part], list[_Part]]:
        """The heads and values of the prefix, and those of the suffix."""
        prefix: list[_Part] = []
        suffix: list[_Part] = []
        for key, count in enumerate(counts):
            if not count:
                continue
            presence = example.presence[key]
            in_suffix = self.affixes.in_suffix[key]
            code = _SUFFIX if in_suffix else _PREFIX
            if self.trained[key] and presence == GLOBAL:
                code += _TARGET
            head = self.affixes.heads[key][presence][first[key]][:count]
            value = donated[key] if key in donated else self._value(example, key, count - len(head))
            affix = suffix if in_suffix else prefix
            affix.extend([(head, code), (value[: count - len(head)], code)])
        return prefix, suffix

    def _value(self, example: _Example, key: int, count: int) -> np.ndarray:
        control = self.controls[key]
        if control and count:
            occurrence = Occurrence(key, local=False, number=example.number, start=example.start, epoch=example.epoch)
            return control.tokens(count, occurrence)
        start = example.value_at + sum(example.value_lengths[:key])
        return self.table.shards[example.shard].metadata["values"][start : start + count]

    def _with_tags(self, text: np.ndarray, example: _Example, keep: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A chunk's text tokens with the tags of the keys to `keep` among them, and each token's code."""
        store = self.table.shards[example.shard].metadata
        span = slice(example.tag_start, example.tag_stop)
        shown = keep[store["tag_keys"][span]]
        tags = store["tags"][span][shown]
        tag_slots = store["tag_slots"][span][shown]
        keys = store["tag_keys"][span][shown]
        for key, control in enumerate(self.controls):
            if control and key in keys:
                occurrence = Occurrence(
                    key, local=True, number=example.number, start=example.start, epoch=example.epoch
                )
                tags[keys == key] = control.tokens(int((keys == key).sum()), occurrence)
        # Each gap between text tokens has two slots: see `TagTokens`.
        text_tokens_before = tag_slots.astype(np.int64) // 2 - example.start
        places = text_tokens_before + np.arange(len(tags))
        codes = np.full(len(text) + len(tags), _TEXT, np.uint8)
        codes[places] = _TAG + _TARGET * self.trained[keys]
        tokens = np.empty(len(codes), np.int64)
        tokens[places] = tags
        tokens[codes == _TEXT] = text
        return tokens, codes
