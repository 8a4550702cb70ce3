"""Import bitsandbytes without the remote code that it would fetch."""

import importlib
import importlib.util
import logging
import sys


def import_bitsandbytes() -> bool:
    """Say whether it is installed. Call this before transformers or peft can import it.

    On some CPUs its import downloads a kernel from the Hub and runs it, unless it finds no `kernels` package.
    """
    if "bitsandbytes" in sys.modules:
        return sys.modules["bitsandbytes"] is not None
    if importlib.util.find_spec("bitsandbytes") is None:
        return False
    kernels = sys.modules.pop("kernels", None)
    sys.modules["kernels"] = None  # type: ignore[assignment]
    complaints = logging.getLogger("bitsandbytes.backends.cpu.ops")
    complaints.disabled = True
    try:
        importlib.import_module("bitsandbytes")
    finally:
        complaints.disabled = False
        del sys.modules["kernels"]
        if kernels is not None:
            sys.modules["kernels"] = kernels
    return True
