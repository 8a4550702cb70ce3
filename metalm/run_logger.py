"""The default logger."""

from collections.abc import Mapping
from typing import Any

from lightning.pytorch.core.saving import save_hparams_to_yaml
from lightning.pytorch.loggers import TensorBoardLogger
from lightning.pytorch.utilities import rank_zero_only

_COMPARED = ("train/loss", "val/loss")


class RunLogger(TensorBoardLogger):
    """Fills TensorBoard's table of hyperparameters. Lightning does so only along with a made-up point of a metric."""

    @rank_zero_only
    def log_hyperparams(self, params: Any, metrics: dict[str, Any] | None = None, step: int | None = None) -> None:
        from torch.utils.tensorboard.summary import hparams

        super().log_hyperparams(params, metrics, step)
        values = dict(self.hparams)  # type: ignore[arg-type]
        if metrics is not None or not values:
            return
        for summary in hparams(_columns(values), dict.fromkeys(_COMPARED, 0)):
            self.experiment._get_file_writer().add_summary(summary)  # `file_writer` is None after a run.
        # Lightning keeps a file that is there, and `Tuner` leaves an empty one.
        save_hparams_to_yaml(f"{self.log_dir}/{self.NAME_HPARAMS_FILE}", values)


def _columns(values: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """
    >>> _columns({"lora": {"rank": 8, "targets": ["q"]}})
    {'lora/rank': 8, 'lora/targets': "['q']"}
    """
    columns: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, Mapping):
            columns |= _columns(value, f"{prefix}{name}/")
        else:
            columns[f"{prefix}{name}"] = value if isinstance(value, bool | int | float) else str(value)
    return columns
