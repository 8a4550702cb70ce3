"""Turn an experiment's YAML into matched runs: one configuration per arm, and one evaluation for all."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from lightning.pytorch.cli import LightningArgumentParser

from datamodules.errors import MetalmError, require_at_least, require_choice
from datamodules.metadata.config import CONDITIONS, Condition
from datamodules.modules.causal_lm import MetadataDataModule
from datamodules.sources import fingerprint
from metalm.run_config.parser import RunConfig
from metalm.studies.comparison import always_shown
from metalm.studies.tokenizer import train_tokenizer

_SOURCES = ("train", "validation", "test")


def _options(parser: LightningArgumentParser) -> None:
    add = parser.add_argument
    add("--name", type=str, default="experiment", help="The experiment's folder, inside trainer.default_root_dir.")
    add(
        "--arms",
        type=list[Condition] | dict[str, Any],
        default=["absent", "real"],
        help="Conditions; or names, each with a condition or with settings that override the rest of the file.",
    )
    add(
        "--baseline",
        type=str | None,
        default=None,
        help="The arm that others are measured against. Default: the first.",
    )
    add(
        "--seeds", type=list[int], default=[0, 1, 2], help="Each decides the initial weights and the order of the text."
    )
    add("--evaluation", type=Condition | dict[str, Any], default={}, help="A condition or settings for all scoring.")
    add("--curve_points", type=int, default=8, help="Validations per run, unless trainer.val_check_interval is set.")
    add("--train_tokenizer", type=int | None, default=None, help="Train a tokenizer of this size on the training text.")


class Arms:
    def __init__(self, arguments: Sequence[str]) -> None:
        self._arguments = list(arguments)
        self.settings = settings = self._parse([]).config
        listed = settings.arms
        arms = {name: name for name in listed} if isinstance(listed, list) else dict(listed)
        self.names, self.seeds = [str(name) for name in arms], list(settings.seeds)
        self.baseline = settings.baseline or next(iter(self.names), "")
        if len(self.names) < 2 or not self.seeds or len(set(self.seeds)) < len(self.seeds):
            raise MetalmError("An experiment needs two arms or more, and one seed or more, each named once.")
        require_choice("baseline", self.baseline, self.names)
        require_at_least("curve_points", settings.curve_points, 1)
        for name in self.names:
            if not re.fullmatch(r"\w[\w.+= -]*", name):
                raise MetalmError(f"The arm {name!r} names a folder. Use letters, digits, spaces and . + = - _")
        self.root = f"{settings.trainer.default_root_dir}/{settings.name}"
        overrides = {str(name): as_arguments(f"arms.{name}", arm) for name, arm in arms.items()}
        self.configs = {name: self._parse(own) for name, own in overrides.items()}
        for_scoring = as_arguments("evaluation", settings.evaluation)
        self._evaluation_keys = {word[2:].partition("=")[0].replace("init_args.", "") for word in for_scoring}
        self._scoring = (
            {name: self._parse(own + for_scoring) for name, own in overrides.items()} if for_scoring else self.configs
        )

    def _parse(self, overrides: list[str]) -> RunConfig:
        return RunConfig("experiment", [*self._arguments, *overrides], _options)

    def data(self) -> dict[str, MetadataDataModule]:
        """Each arm's data. All cut and order the text alike, and validate on the same tokens."""
        training = {name: config.build("data") for name, config in self.configs.items()}
        scoring = {name: config.build("data") for name, config in self._scoring.items()}
        everyone = [*training.values(), *scoring.values()]
        if not all(isinstance(data, MetadataDataModule) for data in everyone):
            raise MetalmError("An experiment trains causal or masked language models. Change data.class_path.")
        if len({data.validation_fraction for data in everyone if data.sources["validation"] is None}) > 1:
            raise MetalmError(
                "The arms hold out different documents, so one would train on the evaluation. Set data.validation."
            )
        if any(config.config.trainer.max_time for config in self.configs.values()):
            raise MetalmError(
                "trainer.max_time would end the arms on different text. Use max_steps; a stopped experiment carries on."
            )
        self._share_a_vocabulary(everyone)
        common = scoring[self.baseline].replace(metadata=scoring[self.baseline].metadata)
        common.seq_len = min(data.seq_len for data in scoring.values())
        if len({(data.long_documents, data.min_last_chunk) for data in scoring.values()}) > 1:
            common.long_documents, common.min_last_chunk = "chunk", 0
        common.matched_with, common.seed = [data.metadata for data in scoring.values()], 0
        for name, data in training.items():
            data.matched_with = [*data.matched_with, *(other.metadata for other in training.values())]
            own = scoring[name].metadata
            # A cooldown prepares a model for use without metadata, so that is how it is scored.
            bare = (own.cooldown or not own.probability) and "data.metadata.condition" not in self._evaluation_keys
            condition = "absent" if bare else own.condition
            data.validates_on = common.replace(metadata=always_shown(own, condition, own.leave_out))
        return training

    def _share_a_vocabulary(self, everyone: list[MetadataDataModule]) -> None:
        """Losses per token compare only under one tokenizer, and the same initial weights need the same size."""
        first = everyone[0]
        if size := self.settings.train_tokenizer:
            origins = first.spec.origins("train")
            if len(origins) != 1 or "://" in self.root:
                raise MetalmError("train_tokenizer needs data.train, and a local trainer.default_root_dir.")
            models = [config.config.model.init_args for config in self.configs.values()]
            if any(model.name_or_path and model.pretrained for model in models):
                raise MetalmError(
                    "A pretrained model needs its own tokenizer. Remove train_tokenizer, or set model.pretrained=false."
                )
            corpus = origins[0].corpus
            identity = [
                fingerprint(corpus.source, corpus.options),
                first.text_field,
                first.max_documents,
                first.on_bad_record,
            ]
            source = hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:8]
            train_tokenizer(corpus, first.max_documents, size, folder := Path(self.root) / f"tokenizer-{size}-{source}")
        markers = sorted({marker for data in everyone for marker in data.metadata.special_tokens})
        for data in everyone:
            data.tokenizer = str(folder) if size else data.tokenizer
            data.metadata = dataclasses.replace(data.metadata, special_tokens=markers)
        vocabularies = {str(data.tokenizer): data for data in everyone}
        if len({data.vocabulary.digest for data in vocabularies.values()}) > 1:
            raise MetalmError("The arms have different tokenizers, so their losses do not compare. Set data.tokenizer.")


def as_arguments(place: str, arm: Any) -> list[str]:
    if isinstance(arm, str):
        require_choice(place, arm, CONDITIONS)
        arm = {"data.metadata.condition": arm}
    if not isinstance(arm or {}, Mapping):
        raise MetalmError(f"{place} is {arm!r}. Give a condition, or settings such as {{model.learning_rate: 1e-4}}.")
    return [
        f"--{key}={value if isinstance(value, str | Path) else json.dumps(value)}" for key, value in _flat(arm or {})
    ]


def _flat(settings: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in settings.items():
        # Dotted keys merge with the rest of the file, where a whole mapping would replace its part.
        if isinstance(value, Mapping) and value and str(key).rpartition(".")[2] not in _SOURCES:
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield f"{prefix}{key}".removesuffix(".class_path"), value
