"""Give a subprocess the environment in which `import torch_mlu` finds the simulated MLU."""

from pathlib import Path

from tests.simulators.building import built_library

SIMULATOR = Path(__file__).parent / "simulator"


def simulator_environment():
    """Variables to add to a subprocess's environment. Skips the calling test where the simulator cannot be built."""
    library = built_library(SIMULATOR / "device.cpp")
    return {"PYTHONPATH": str(SIMULATOR), "MLU_SIMULATOR_LIBRARY": str(library), "MLU_VISIBLE_DEVICES": "0,1"}
