"""Silence what our dependencies say about a healthy run. Each entry says why it does not apply."""

import logging
import warnings

from datamodules.errors import made_safe

_HARMLESS = (
    # The last step of a run is always logged.
    r"The number of training batches \(\d+\) is smaller than the logging interval",
    # A run without validation data.
    r"Total length of `list` across ranks is zero",
    # Lightning's own use of torch's pytree.
    r".*isinstance\(treespec, LeafSpec\)",
)
# Advertisements, devices that were not asked for, and a line that lands in the middle of the progress bar.
_NOISE = ("Tip:", "available: False", "`Trainer.fit` stopped: `max_")


def _is_not_noise(record: logging.LogRecord) -> bool:
    return not any(text in record.getMessage() for text in _NOISE)


def quieten() -> None:
    for message in _HARMLESS:
        warnings.filterwarnings("ignore", message)
    notices = logging.getLogger("lightning.pytorch.utilities.rank_zero")
    notices.addFilter(_is_not_noise)
    notices.addFilter(made_safe)  # Lightning names a checkpoint by its whole URL.
