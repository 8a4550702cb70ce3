"""What loading needs of a task."""

from typing import Any, Protocol

import numpy as np

from datamodules.examples.assembly import Assembler
from datamodules.examples.table import Rows
from datamodules.planning.steps import Shape


class Objective(Protocol):
    """Turns rows of the table of examples into a batch. It must pickle small, since data workers may be spawned."""

    assembler: Assembler

    def target_count(self, examples: np.ndarray) -> int:
        """What the summed loss of these examples is divided by."""

    def collate(self, rows: Rows, shape: Shape, step_targets: int) -> Any:
        """A batch with these lengths."""
