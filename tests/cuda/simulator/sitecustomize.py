"""Python runs this first in each process that has this folder on its path, so every rank finds the simulated GPUs."""

import ctypes
import os
import sys

# Before torch is imported, since it asks only once whether it has CUDA.
ctypes.CDLL(os.environ["CUDA_SIMULATOR_LIBRARY"])

from simulated_cuda import collectives, kernels, runtime  # noqa: E402

sys.modules["bitsandbytes"] = None  # peft imports it if it can, and it would look for CUDA's own libraries.
runtime.install()
kernels.register()
collectives.register()
