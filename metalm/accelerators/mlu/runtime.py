"""Finding and importing torch_mlu. This needs no Lightning, so that the doctor works where Lightning does not."""

import importlib.util
import os
from types import ModuleType

import torch

from datamodules.errors import MetalmError


def torch_mlu_is_installed() -> bool:
    return importlib.util.find_spec("torch_mlu") is not None


def mlu_backend() -> ModuleType:
    """Import torch_mlu, and return the `torch.mlu` module that the import creates."""
    if not torch_mlu_is_installed():
        raise MetalmError(
            f"An MLU needs torch_mlu: install the build for torch {torch.__version__} from Cambricon's SDK. "
            "The public source releases are for a torch older than metalm supports."
        )
    # The default check starts the driver, after which a forked process cannot use the device.
    os.environ.setdefault("PYTORCH_CNDEV_BASED_MLU_CHECK", "1")
    try:
        import torch_mlu  # noqa: F401
    except (ImportError, OSError, RuntimeError) as error:
        cause = str(error).partition("\n")[0]
        raise MetalmError(
            f"torch_mlu does not load with torch {torch.__version__} ({cause}). "
            "Install the build made for this torch, or set trainer.accelerator=cpu."
        ) from error
    return torch.mlu  # type: ignore[attr-defined]
