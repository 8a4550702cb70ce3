"""`RunIdentity` answers "is this the same run?" for resuming, for experiments and for branching.

Each layer adds what it knows: the data its settings and digests, the module its arguments, the Trainer its options.

| Keys | Values |
|---|---|
| `data.seed`, `model.lora`, `trainer.precision`, ... | A setting, under the name of its flag |
| `digest.tokenizer`, `digest.text`, `digest.model`, ... | A hash of content, which survives moving the files |
| `step.rows`, `step.accumulation` | The rows in an optimizer step, and a schedule that changes their number |
| `optimizer.lr`, `scheduler.step_size`, ... | What a user's function built, which no setting records |
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

from datamodules.errors import MetalmError
from datamodules.redaction import shareable, without_secrets

MODEL_NAME = "model.name_or_path"
MODEL_DIGEST = "digest.model"

_NAMES = {
    "digest.tokenizer": "the tokenizer",
    "step.rows": "batch_size x devices x accumulation",
    "step.accumulation": "GradientAccumulationScheduler",
}


class Change(NamedTuple):
    key: str
    was: Any
    now: Any

    @property
    def name(self) -> str:
        """The key, as a message words it."""
        group, _, rest = self.key.partition(".")
        if self.key in _NAMES:
            return _NAMES[self.key]
        if group == "digest":
            return f"the training data's {rest}"
        if group.startswith(("optimizer", "scheduler")):
            return "the " + self.key.replace(".", "'s ")
        return self.key

    def __str__(self) -> str:
        if self.key == "digest.first_weights":
            return "the model was loaded from another checkpoint than this run began with"
        if self.key.startswith("digest."):
            return f"{self.name} changed"  # The hashes would tell a reader nothing.
        return f"{self.name} was {self.was!r} and is {self.now!r}"


class _OtherModelFiles(Change):
    def __str__(self) -> str:
        return f"{self.key} is {self.now!r}, whose files are not those of {self.was!r} as it was"


class RunIdentity(Mapping[str, Any]):
    """All that decides a run's weights, as JSON values without secrets. `dict(identity)` is what is stored.

    >>> saved = RunIdentity({"data.seed": 0, "model.betas": (0.9, 0.99), "digest.text": "a1"})
    >>> now = saved | {"data.seed": 1, "digest.text": "b2", "data.added_later": True}
    >>> [str(change) for change in saved.diff(now)]
    ['data.seed was 0 and is 1', "the training data's text changed"]
    """

    def __init__(self, values: Mapping[str, Any] | None = None) -> None:
        self._values: dict[str, Any] = without_secrets(json.loads(json.dumps(dict(values or {}), default=str)))

    @classmethod
    def of_settings(cls, prefix: str, settings: Mapping[str, Any]) -> "RunIdentity":
        return cls({f"{prefix}.{name}": value for name, value in settings.items()})

    def __getitem__(self, key: str) -> Any:
        return self._values[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return f"RunIdentity({self._values})"

    def __or__(self, other: Mapping[str, Any]) -> "RunIdentity":
        return RunIdentity({**self, **other})

    def only(self, *keys: str) -> "RunIdentity":
        return RunIdentity({key: value for key, value in self.items() if key in keys})

    def without(self, *keys: str) -> "RunIdentity":
        return RunIdentity({key: value for key, value in self.items() if key not in keys})

    @property
    def digest(self) -> str:
        return hashlib.sha256(_canonical(self._values).encode()).hexdigest()[:20]

    def diff(self, now: "RunIdentity") -> list[Change]:
        """What has changed since this identity was stored.

        A key that only one side has is not compared: a later release, or later code of the user's, may have added it.
        So whoever builds an identity writes None for a setting that is not in use, and does not leave it out.
        """
        shared = [key for key in self if key in now and key not in (MODEL_NAME, MODEL_DIGEST)]
        changed = [key for key in shared if _canonical(self[key]) != _canonical(now[key])]
        return self._model_changes(now) + [Change(key, self[key], now[key]) for key in changed]

    def require_resumable_as(self, now: "RunIdentity") -> None:
        if changes := self.diff(now):
            raise MetalmError(
                f"Cannot resume: {'; '.join(map(str, changes))}.\n"
                "Undo the change, give the run a new name, or start a new run from an export of the checkpoint."
            )

    def _model_changes(self, now: "RunIdentity") -> list[Change]:
        """A model may be moved, so its files decide where their digests are known."""
        if MODEL_NAME not in self or MODEL_NAME not in now:
            return []
        old_name, new_name = self[MODEL_NAME], now[MODEL_NAME]
        if self.get(MODEL_DIGEST) and now.get(MODEL_DIGEST):
            is_same = self[MODEL_DIGEST] == now[MODEL_DIGEST]
            return [] if is_same else [_OtherModelFiles(MODEL_NAME, old_name, new_name)]
        if old_name and MODEL_DIGEST not in self and now.get(MODEL_DIGEST):
            # The stored run recorded no digest, so only the last parts of the two paths can say that it is one model.
            is_same = shareable(os.path.abspath(old_name)) == shareable(os.path.abspath(new_name))
        else:
            is_same = old_name == new_name
        return [] if is_same else [Change(MODEL_NAME, old_name, new_name)]


def _canonical(value: Any) -> str:
    """As text in which 1 equals 1.0, NaN equals itself, and the order of keys does not count."""
    return json.dumps(json.loads(json.dumps(value), parse_int=float), sort_keys=True)
