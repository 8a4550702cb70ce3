"""From a spec to its splits: prepare the sources of each role, hold some documents out, and check what came of it."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from datamodules.errors import MetalmError, log
from datamodules.examples import holdout
from datamodules.examples.holdout import HashRange
from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.preparation.preparer import Origin, Preparer, Recipe
from datamodules.specs.base import SPLITS, DataSpec
from datamodules.splits import checks
from datamodules.splits.accounts import Sources
from datamodules.splits.split import Split
from datamodules.vocabulary import Vocabulary


class Prepared(NamedTuple):
    """The sources of one role."""

    origins: list[Origin]
    sources: Sources
    formats: Sequence[MetadataConfig]


class Opener:
    """Opens a spec's splits. Each role's sources are prepared once: a held-out split shares those of training."""

    def __init__(self, spec: DataSpec, vocabulary: Vocabulary, preparer: Preparer) -> None:
        self._spec = spec
        self._vocabulary = vocabulary
        self._preparer = preparer
        self._prepared: dict[str, Prepared] = {}

    def open(self, name: str) -> Split | None:
        """None if there is no such split."""
        spec = self._spec
        is_held_out = name == "validation" and spec.holds_out
        role = "train" if is_held_out else name
        if spec.source(role) is None:
            return None
        if is_held_out and spec.seen_by_model and not spec.seen_by_model.held_out:
            raise MetalmError("The model held nothing out, so it may have seen these documents. Set data.validation.")
        origins, sources, formats = self.prepared(role)
        if role == "train" and spec.holds_out:
            if is_held_out:
                self._report_hold_out()
            ranges = [HashRange(high=edge) for edge in self._scored_edges] if is_held_out else self._trained_ranges()
            sources = self._preparer.recut(sources, spec.policy(self._vocabulary, name), ranges)
        if not is_held_out:
            for origin, shards in zip(origins, sources, strict=True):
                checks.require_examples(origin, shards)
        split = Split(name, spec, self._vocabulary, origins, sources, formats)
        return split if len(split) else None

    def prepared(self, role: str) -> Prepared:
        if role not in self._prepared:
            origins = self._origins(role)
            recipe = self._recipe(role)
            sources = self._preparer.prepare(origins, recipe)
            for origin, shards in zip(origins, sources, strict=True):
                checks.require_documents(origin, shards)
            self._require_keys(role, sources, _distinct([*recipe.formats, *recipe.matched]))
            if not self._spec.takes_tags:
                checks.refuse_spans(sources)
            self._prepared[role] = Prepared(origins, sources, recipe.formats)
        return self._prepared[role]

    def prepare_part(self, part: int, parts: int) -> None:
        """Build one job's share of the shards."""
        for role in SPLITS:
            self._preparer.prepare_part(self._origins(role), self._recipe(role), part, parts)

    def held_out_shares(self) -> dict[str, float]:
        """For each training source, the share of the range of hashes that is not trained on."""
        if not self._spec.holds_out:
            return {}
        sources = zip(self.prepared("train").origins, self._trained_ranges(), strict=True)
        return {origin.name: holdout.share_below(trained.low) for origin, trained in sources}

    def _origins(self, role: str) -> list[Origin]:
        return [
            dataclasses.replace(origin, corpus=self._spec.for_vocabulary(origin.corpus, self._vocabulary))
            for origin in self._spec.origins(role)
        ]

    def _require_keys(self, role: str, sources: Sources, formats: Sequence[MetadataConfig]) -> None:
        error = checks.missing_key(sources, formats)
        if error is None:
            return
        if "metadata" in self._spec.inherited:
            # The keys are the model's, not the user's. Records may lack them, as they may in training.
            log.info(f"data.{role} has no values for some of the model's metadata keys, so it is used without them.")
            return
        if role == "train" or self._spec.source("train") is None:
            raise error
        self.prepared("train")  # A small validation set may lack a rare key, if the training data has it.

    def _recipe(self, role: str) -> Recipe:
        spec = self._spec
        in_stages = [stage.metadata for stage in spec.stage_settings()] if role == "train" else []
        held_out = spec.validation_fraction if role == "train" and spec.holds_out else 0
        return Recipe(
            formats=_distinct([spec.written_metadata, *in_stages]),
            matched=spec.matched_with,
            policy=spec.policy(self._vocabulary, role),
            # A guess at `_edge`, which is known only once all shards are read. If it is wrong, they are cut again.
            hashes=HashRange(low=holdout.usual_edge(held_out)),
            max_documents=spec.max_documents,
            stop_at_bad_records=spec.on_bad_record == "error",
        )

    @functools.cached_property
    def _hashes(self) -> list[list[np.ndarray]]:
        return [[shard.metadata[0]["sorted_hash"] for shard in shards] for shards in self.prepared("train").sources]

    @functools.cached_property
    def _edge(self) -> int:
        """The hash below which a source's documents are held out, unless that gives more than `max_held_out`."""
        hashes_by_shard = [hashes for of_source in self._hashes for hashes in of_source]
        fraction = self._spec.validation_fraction
        seen = self._spec.seen_by_model
        return holdout.holdout_edge(hashes_by_shard, min(fraction, seen.held_out) if seen else fraction)

    @functools.cached_property
    def _scored_edges(self) -> list[int]:
        """For each source, the hash below which its documents are scored."""
        cap = self._spec.max_held_out if self._spec.order > 1 else None
        edges = [holdout.capped_edge(hashes, self._edge, cap) if cap else self._edge for hashes in self._hashes]
        seen = self._spec.seen_by_model
        if not seen or not seen.held_out_by_source:
            return edges
        unseen = [holdout.usual_edge(seen.unseen_share(origin.name)) for origin in self.prepared("train").origins]
        return list(map(min, edges, unseen))

    def _trained_ranges(self) -> list[HashRange]:
        """All that is not scored. A run of order 2 also keeps out what `max_held_out` leaves unscored."""
        return [HashRange(low=edge if self._spec.order > 2 else self._edge) for edge in self._scored_edges]

    def _report_hold_out(self) -> None:
        fraction = self._spec.validation_fraction
        for origin, hashes in zip(self.prepared("train").origins, self._hashes, strict=True):
            held = holdout.count_below(hashes, self._edge)
            documents = sum(map(len, hashes))
            if not held and origin.name:
                log.info(f"{origin.setting}: none of its {documents:,} documents is held out, so it is not validated.")
            elif holdout.is_far_from_share(held, documents, fraction):
                log.info(
                    f"{origin.setting}: {held:,} of {documents:,} documents are held out, which is far from "
                    f"data.validation_fraction ({fraction:g}), because all copies of a text go to one "
                    "side. Remove the copies, or set data.validation."
                )


def _distinct(configs: Sequence[MetadataConfig]) -> list[MetadataConfig]:
    """The first of each format."""
    formats = [format_settings(config) for config in configs]
    return [config for index, config in enumerate(configs) if formats.index(formats[index]) == index]
