"""Remember the commit that a Hub data set's branch was at, for a run that is told to stay offline."""

import contextlib
import dataclasses
from pathlib import Path

from datamodules.atomic import atomic_write
from datamodules.preparation.cache import store_key
from datamodules.sources.hub import pinned
from datamodules.sources.options import HubDataset


def at_its_commit(source: HubDataset, cache: Path) -> HubDataset:
    """Only HF_HUB_OFFLINE takes the last known commit. A Hub that refuses or fails cannot say that it still holds."""
    from huggingface_hub import constants

    path = cache / "revisions" / store_key([constants.ENDPOINT, source.name, source.revision])
    known = path.read_text() if path.is_file() else None
    if constants.HF_HUB_OFFLINE and known:
        return dataclasses.replace(source, revision=known)
    current = pinned(source)
    if current.revision and current.revision not in (source.revision, known):
        with contextlib.suppress(OSError), atomic_write(path) as partial:  # The cache may be read-only.
            Path(partial).write_text(current.revision)
    return current
