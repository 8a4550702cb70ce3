"""Find the scored documents whose text an arm trains on."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from datamodules.errors import MetalmError
from datamodules.split import Split, trained_copies
from metalm.studies.matching import MatchedData


@dataclass(frozen=True)
class Overlap:
    left_out: np.ndarray  # The numbers of the documents that no table or curve counts.
    is_training_text: bool  # Every arm trains on the whole split, which the user gave as it is.


def find_overlap(data: MatchedData) -> dict[str, Overlap]:
    """For each scored split."""
    trained = {arm: training.pipeline.required_split("train") for arm, training in data.training.items()}
    return {split: _overlap(data.common.pipeline.required_split(split), trained) for split in data.splits}


def _overlap(split: Split, trained: Mapping[str, Split]) -> Overlap:
    documents = split.documents()
    seen = {arm: np.isin(documents.number, trained_copies(split, train)) for arm, train in trained.items()}
    by_any = np.any(list(seen.values()), axis=0)
    if np.all(list(seen.values())):
        return Overlap(documents.number[:0], is_training_text=True)
    if by_any.all():
        arm = max(seen, key=lambda name: seen[name].sum())
        raise MetalmError(
            f"The arm {arm} would train on the {split.name} documents that all arms are scored on. "
            f"Set data.{split.name} once for all arms, to text that none trains on."
        )
    return Overlap(documents.number[by_any], is_training_text=False)
