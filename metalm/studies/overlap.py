"""Find the scored documents whose text an arm trains on."""

from dataclasses import dataclass

import numpy as np

from datamodules.errors import MetalmError
from datamodules.splits.split import Documents
from metalm.studies.matching import MatchedData
from metalm.studies.run_folder import digest


@dataclass(frozen=True)
class Overlap:
    left_out: np.ndarray  # The numbers of the documents that no table counts.
    is_training_text: bool  # Every arm trains on the whole split, which the user gave as it is.


def find_overlap(data: MatchedData) -> dict[str, Overlap]:
    """For each scored split. Copies are found by a hash of the whole text, so near copies are not."""
    scored = {split: data.common.pipeline.required_split(split).documents() for split in data.splits}
    hashes = np.concatenate([documents.hash for documents in scored.values()])
    by_content: dict[str, np.ndarray] = {}  # So that training data which arms share is searched once.
    seen_by = {}
    for arm, training in data.training.items():
        split = training.pipeline.required_split("train")
        digests = split.digests()
        examples = digests["examples"] if split.spec.paired else digests["chunks"]
        content = digest([digests["text"], examples])
        if content not in by_content:
            by_content[content] = np.intersect1d(split.documents().hash, hashes)
        seen_by[arm] = by_content[content]
    return {split: _overlap(split, documents, seen_by) for split, documents in scored.items()}


def _overlap(split: str, documents: Documents, seen_by: dict[str, np.ndarray]) -> Overlap:
    seen = {arm: np.isin(documents.hash, hashes) for arm, hashes in seen_by.items()}
    by_any = np.any(list(seen.values()), axis=0)
    if np.all(list(seen.values())):
        return Overlap(documents.number[:0], is_training_text=True)
    if by_any.all():
        arm = max(seen, key=lambda name: seen[name].sum())
        raise MetalmError(
            f"The arm {arm} would train on the {split} documents that all arms are scored on. "
            f"Set data.{split} once for all arms, to text that none trains on."
        )
    return Overlap(documents.number[by_any], is_training_text=False)
