"""Give a subprocess the environment in which torch finds two simulated GPUs."""

from pathlib import Path

import pytest
import torch

from tests.simulators.building import built_library

SIMULATOR = Path(__file__).parent / "simulator"


def simulator_environment():
    """Variables to add to a subprocess's environment. Skips the calling test where the simulator cannot be built."""
    if torch.backends.cuda.is_built() or torch.__version__ < "2.13":
        pytest.skip("The simulated GPU takes the place of CUDA in a CPU build of torch 2.13 or later: make test-cuda")
    library = built_library(SIMULATOR / "device.cpp")
    return {"PYTHONPATH": str(SIMULATOR), "CUDA_SIMULATOR_LIBRARY": str(library), "CUDA_VISIBLE_DEVICES": "0,1"}
