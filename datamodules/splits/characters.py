"""Find the characters of the training data that a tokenizer lacks."""

import dataclasses
from concurrent.futures import Executor

from datamodules.additions import lacking_characters, layout_in, may_lack_characters
from datamodules.examples.holdout import HashRange
from datamodules.metadata.config import MetadataConfig, format_settings
from datamodules.preparation.cache import cache_folder
from datamodules.preparation.preparer import Origin, Preparer, Recipe
from datamodules.specs.base import DataSpec
from datamodules.store.character_corpus import CharacterCorpus
from datamodules.vocabulary import Vocabulary


def characters_to_add(
    spec: DataSpec, vocabulary: Vocabulary, executor: Executor | None, part: tuple[int, int] | None
) -> list[str]:
    """As `data.add_characters` asks. Nothing is read for a tokenizer that can write any text."""
    is_asked_for = spec.order >= 3 if spec.add_characters is None else spec.add_characters
    if not is_asked_for or not may_lack_characters(vocabulary):
        return []
    # Before order 3, neither metadata nor line breaks counted.
    in_use = [stage.metadata for stage in spec.stage_settings()] if spec.order >= 3 else [MetadataConfig()]
    formats = list({repr(format_settings(config)): config for config in in_use}.values())
    if spec.text_uses == ("ignored", "ignored") and not any(config.keys or config.prefix_start for config in formats):
        return []
    whole_tokens = spec.whole_tokens(vocabulary)
    origins = [_scanning(origin, spec, formats, whole_tokens) for origin in spec.origins("train")]
    recipe = Recipe(
        formats=formats,
        matched=(),
        policy=spec.policy(vocabulary, "train"),
        hashes=HashRange(),
        max_documents=spec.max_documents,
        stop_at_bad_records=spec.on_bad_record == "error",
    )
    preparer = Preparer(cache_folder(spec.cache_dir), vocabulary, executor)
    if part is not None:
        # A job of an array needs every shard's characters. It reads its own share first, while the others read theirs.
        preparer.prepare_part(origins, recipe, *part)
    sources = preparer.prepare(origins, recipe)
    found = {character for shards in sources for shard in shards for character in shard.text.facts["characters"]}
    for text in (text for config in formats for text in _fixed_texts(config)):
        for token in whole_tokens:
            text = text.replace(token, "")
        found.update(text, layout_in(text))
    return [each for each in lacking_characters(vocabulary, found) if spec.order >= 3 or not each.isspace()]


def _scanning(origin: Origin, spec: DataSpec, formats: list[MetadataConfig], whole_tokens: list[str]) -> Origin:
    scanned = origin.corpus
    corpus = CharacterCorpus(
        source=scanned.source,
        role=scanned.role,
        options=scanned.options,
        aligned=scanned.aligned,
        # A shard's task carries this corpus, which must not bring all of the source along.
        scanned=scanned if scanned.aligned else dataclasses.replace(scanned, source=[]),
        uses=spec.text_uses,
        formats=formats,
        where=origin.where,
        whole_tokens=whole_tokens,
    )
    return dataclasses.replace(origin, corpus=corpus)


def _fixed_texts(config: MetadataConfig) -> list[str]:
    """What a format writes between the labels and values of records."""
    texts = [config.prefix_start, config.prefix_end] if config.keys or config.prefix_start else []
    if len(config.keys) > 1:
        texts.append(config.separator)
    if config.suffix_keys:
        texts.append(config.suffix_start)
    if config.announce:
        texts += [config.announce_markers.get(key, key) for key in config.keys]
    return texts
