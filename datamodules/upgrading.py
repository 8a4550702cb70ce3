"""What earlier releases stored is upgraded here, as it is read, so that the rest of metalm knows one shape.

| Format | What it lacks, or has in another shape |
|---|---|
| 1 | No mixtures, stages or token budgets; no record of the adapters; digests of one store for a whole source |
| 2 | Identities with English keys; no digest of a checkpoint's first weights |

How an earlier release ordered and cut the data is not a format: a run keeps that by its `order` (see `spec.py`).
Each function leaves what is already in the current format as it is. A token store of an earlier format is not
upgraded: its folder has another name, so the source is tokenised again.
"""

import hashlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from datamodules.errors import MetalmError
from datamodules.identity import RunIdentity
from datamodules.metadata.config import MetadataConfig, without_misspellings
from datamodules.redaction import without_secrets
from datamodules.store.examples import ExampleTable, ShardStores, stored_columns
from datamodules.store.metadata import MetadataManifest

FORMAT_VERSION = 3  # Of a checkpoint's three parts: the module's, the data module's and the run's.

_RENAMED_KEYS = {
    "batch_size x devices x accumulation": "step.rows",
    "GradientAccumulationScheduler": "step.accumulation",
    "tokenizer": "digest.tokenizer",
    "model folder's content": "digest.model",
}
# Formats 1 and 2 wrote these for a setting that was not given, also beside a user's optimizer.
_OLD_DEFAULTS = {"model.learning_rate": 5e-5, "model.weight_decay": 0.01, "model.betas": [0.9, 0.999]}
_BLOCK = 1 << 20


# Checkpoints.


def upgrade_checkpoint(checkpoint: dict[str, Any]) -> None:
    """Upgrade the module's and the data module's parts, in place."""
    part = checkpoint["metalm"]
    if part["format_version"] > FORMAT_VERSION:
        raise MetalmError(f"This checkpoint has format version {part['format_version']}. Upgrade metalm to read it.")
    if part["format_version"] == FORMAT_VERSION:
        return
    for name, state in checkpoint.items():
        # Lightning files a data module's state under its class's name, which may be a user's.
        if isinstance(state, dict) and {"position", "identity"} <= state.keys():
            checkpoint[name] = upgraded_data_state(state)
    settings = part["settings"]
    part["format_version"] = FORMAT_VERSION
    part["description"] = upgraded_description(part["description"])
    part["origin"] = {}
    part["identity"] = _subclass_identity(part)
    if not isinstance(settings["optimizer"], str):
        _forget_ignored_options(part)
        part["identity"] |= _optimizer_identity(checkpoint)


def _subclass_identity(part: Mapping[str, Any]) -> dict[str, Any]:
    if "constructor" not in part:
        return {}
    call, settings = part["constructor"], part["settings"]
    identity = {
        f"model.{name}": value
        for name, value in call["arguments"].items()
        if name not in settings and not (value and value == settings["name_or_path"])
    }
    # Sharding had replaced the class, whose full name is then lost.
    return identity if call["class"].startswith("FSDP") else {"model.class": call["class"]} | identity


def _forget_ignored_options(part: dict[str, Any]) -> None:
    """Beside a user's optimizer, formats 1 and 2 ignored `betas`, and `weight_decay` at its default."""
    settings = part["settings"]
    arguments = part.get("constructor", {}).get("arguments", {})
    ignored = ["betas"]
    if settings["weight_decay"] == _OLD_DEFAULTS["model.weight_decay"]:
        ignored.append("weight_decay")
    else:
        settings["optimizer"].get("init_args", {}).pop("weight_decay", None)
    for name in ignored:
        if arguments.get(name) == settings.pop(name):
            arguments[name] = None


def _optimizer_identity(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    if not checkpoint.get("optimizer_states"):
        return {}
    group = checkpoint["optimizer_states"][0]["param_groups"][0]
    options = {"optimizer.lr": group.get("initial_lr"), "optimizer.weight_decay": group.get("weight_decay")}
    return {key: value for key, value in options.items() if value is not None}


def optimizer_lacks_subclass_weights(checkpoint: Mapping[str, Any], in_model: int, in_module: int) -> bool:
    """Format 1 trained only the model's weights. The counts are of the tensors that train now.

    >>> saved = {"optimizer_states": [{"param_groups": [{"params": [0, 1]}]}]}
    >>> optimizer_lacks_subclass_weights(saved, 2, 3), optimizer_lacks_subclass_weights(saved, 1, 2)
    (True, False)
    """
    groups = [group for state in checkpoint.get("optimizer_states", ()) for group in state["param_groups"]]
    return sum(len(group["params"]) for group in groups) == in_model < in_module


def upgraded_adapters(checkpoint: Mapping[str, Any], head: Iterable[str], embeddings: Iterable[str]) -> dict[str, Any]:
    """The fields of a LoRA checkpoint's `Adapters`. `head` and `embeddings` name those weights of its model.

    Format 1 has no record of them. It left fused experts out, and trained the whole embeddings if any token was added.
    """
    part = checkpoint["metalm"]
    if "adapters" in part:
        return part["adapters"]
    suffix = ".lora_A.default.weight"
    adapted = [name.removesuffix(suffix) for name in checkpoint["state_dict"] if name.endswith(suffix)]
    layers = part["settings"]["lora"]["targets"] or [name.removeprefix("model.") for name in adapted]
    whole = {*head, *embeddings} if part["description"]["added_tokens"] else set(head)
    return {"layers": layers, "whole": sorted(whole)}


def upgraded_description(description: Mapping[str, Any]) -> dict[str, Any]:
    """A checkpoint's or an export's `DataDescription`, with the fields that are read by name and that it may lack."""
    unused: dict[str, Any] = {
        "objective": None,
        "held_out": 0.0,
        "held_out_by_source": {},
        "training_text": "",
        "allowed_special": [],
        "adds_characters": False,
        "settings": {},
        "stage_metadata": [],
    }
    return unused | dict(description)


def upgraded_data_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """A data module's `state_dict`, which a user's own loop may have saved apart from any checkpoint."""
    if "format_version" in state:
        return dict(state)
    unused = {} if "order" in state else {"data.mixture": None, "data.stages": None}
    identity = unused | _with_machine_keys(state["identity"])
    return {"order": 1, **state, "identity": identity, "format_version": FORMAT_VERSION}


def upgraded_run_state(state: Mapping[str, Any]) -> dict[str, Any]:
    """What the `Checkpoints` callback adds, also to the checkpoint of a module that is not ours."""
    if "format_version" in state:
        return dict(state)
    upgraded = {"format_version": FORMAT_VERSION, **state, "started_from": without_secrets(state.get("started_from"))}
    for part in ("fixed", "limits"):
        upgraded[part] = {
            name if name == "seed_everything" else f"trainer.{name}": value for name, value in state[part].items()
        }
    return upgraded


def _with_machine_keys(identity: Mapping[str, Any]) -> dict[str, Any]:
    renamed = {}
    for key, value in without_misspellings(identity, "data.metadata.").items():
        words = key.removeprefix("the ")
        renamed[_RENAMED_KEYS.get(words, words.replace("training data's ", "digest."))] = value
    return renamed


# Experiments.


def stored_identity(record: Mapping[str, Any]) -> RunIdentity:
    """The identity in the record of an experiment's run."""
    if record["format_version"] >= 3:
        return RunIdentity(record["identity"])
    unused = ["branch_from", "data.mixture", "data.stages", "trainer.max_tokens", "model.lr_scheduler"]
    identity = dict.fromkeys(unused) | _with_machine_keys(record["identity"])
    if not isinstance(identity.get("model.optimizer"), str):
        identity |= {key: None for key, default in _OLD_DEFAULTS.items() if identity.get(key) == default}
    return RunIdentity(identity)


def upgraded_run_record(record: Mapping[str, Any]) -> dict[str, Any]:
    """A run's run.json or result.json. `scored_as` is the identity as it was written, which names the score files."""
    written = record["identity"]
    upgraded = {**record, "scored_as": written}
    if record["format_version"] >= 3:
        return upgraded
    if record["format_version"] == 1:
        upgraded["curve_scoring"] = [*written["evaluation"], written["trainer.limit_val_batches"]]
    # Format 1 has `tokens` too, but it counts the validation text there.
    uncounted = dict.fromkeys(["tokens", "weights", "flops"])
    return {"versions": "an earlier metalm", **upgraded, **uncounted, "identity": dict(stored_identity(record))}


def recorded_formats(record: Mapping[str, Any]) -> list[MetadataConfig]:
    """The metadata of a run and of its stages, from an upgraded record of format 1 or 2, which pinned no formats."""
    identity, prefix = record["identity"], "data.metadata."
    settings = {key.removeprefix(prefix): value for key, value in identity.items() if key.startswith(prefix)}
    changes: list[dict[str, Any]] = [{}, *(stage["metadata"] for stage in identity["data.stages"] or ())]
    return [MetadataConfig(**settings | change) for change in changes]


def recorded_losses(result: Mapping[str, Any], curve_key: Sequence[Any], documents: int) -> tuple[Any, Any] | None:
    """Each validation document's loss and tokens, which format 1 kept in result.json. None if the text was other."""
    # The keys' last entry, the limit on batches, may differ. The count of documents is checked instead.
    if len(result.get("document_losses", ())) != documents or result["curve_scoring"][:3] != curve_key[:3]:
        return None
    return result["document_losses"], result["document_tokens"]


def looks_before(report: Mapping[str, Any]) -> list[dict[str, Any]]:
    """The looks at an experiment that has no looks.json. Formats 1 and 2 kept none, but such a report was one."""
    if report["format_version"] > 2 or len(report.get("seeds", ())) < 2:
        return []
    arms = list(report["arms"])
    return [{"seeds": sorted(report["seeds"]), "arms": {"": arms}, "comparisons": len(arms) - 1}]


# The digests of format 1, which a run that began then keeps: SHA-256 of the arrays of one store for the whole source.


def chunk_digests(table: ExampleTable) -> dict[str, str]:
    metadata = "".join(_metadata_digest(table, name)[:16] for name in ("presence", "values", "tags", "tag_slots"))
    rows = _rows(table, length_of=lambda rows: rows["full_length"])
    return {"text": _text_digest(table), "metadata": metadata, "chunks": _sha256(rows)}


def pair_digests(table: ExampleTable, stored_labels: Sequence[list[str]], token_type: DTypeLike) -> dict[str, str]:
    """`stored_labels` has, for each shard, the labels that its array `label` indexes."""
    shards = list(zip(table.shards, stored_labels, strict=True))
    seconds = (
        shard.text.item("second", document).astype(token_type)
        for shard in table.shards
        for document in shard.metadata["document"]
    )
    in_use = (stored[index] for shard, stored in shards for index in shard.metadata.manifest(MetadataManifest).labels)
    names = list(dict.fromkeys(in_use))
    labels = _sha256(_labels(shard, stored, names) for shard, stored in shards)
    rows = _rows(table, length_of=lambda rows: 1 + rows["full_length"] - rows["bare_length"] + rows["stop"])
    return {
        "text": _text_digest(table) + _sha256(seconds),
        "labels": labels + "\t".join(names[:100]),
        "metadata": _metadata_digest(table, "presence") + _metadata_digest(table, "values"),
        "examples": _sha256(rows),
    }


def _text_digest(table: ExampleTable) -> str:
    by_shard = (shard.text["hash"][shard.metadata["document"]] for shard in table.shards)
    return _sha256((hashes >> np.uint64(32)).astype(np.uint32) for hashes in by_shard)


def _metadata_digest(table: ExampleTable, array: str) -> str:
    return _sha256(shard.metadata[array] for shard in table.shards)


def _labels(shard: ShardStores, stored: list[str], names: list[str]) -> np.ndarray:
    labels = shard.text["label"][shard.metadata["document"]]
    if names:
        place = {name: index for index, name in enumerate(names)}
        indices = np.array([place.get(name, 0) for name in stored], np.float64)
        labelled = ~np.isnan(labels)
        labels[labelled] = indices[labels[labelled].astype(np.int64)]
    return labels


def _rows(table: ExampleTable, length_of: Callable[[np.ndarray], np.ndarray]) -> Iterator[np.ndarray]:
    tags_before = 0
    for shard in table.shards:
        all_rows = shard.examples["table"].view(stored_columns(table.keys))
        for first in range(0, len(all_rows), _BLOCK):
            rows = all_rows[first : first + _BLOCK]
            columns = [
                rows["document"].astype(np.int64) + shard.first_number,
                rows["start"],
                rows["stop"],
                rows["tag_start"] + tags_before,
                rows["tag_stop"] + tags_before,
                rows["bytes"],
                rows["ends"],
                length_of(rows),
                rows["tag_counts"],
            ]
            yield np.column_stack(columns).astype(np.int64)
        tags_before += shard.metadata.length("tags")


def _sha256(arrays: Iterable[np.ndarray]) -> str:
    digest = hashlib.sha256()
    for array in arrays:
        digest.update(np.ascontiguousarray(array).ravel().data)
    return digest.hexdigest()
