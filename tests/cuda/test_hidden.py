import pytest

from tests.cuda.simulation import simulator_environment
from tests.distributed.processes import ROOT, launch

pytestmark = pytest.mark.slow
PROBE = """
import metalm, pytest

def test_usual():
    assert metalm.Trainer(logger=False).strategy.root_device.type == "cpu"

@pytest.mark.hardware
def test_hardware():
    assert metalm.Trainer(logger=False, devices=1).strategy.root_device.type == "cuda"
"""


@pytest.mark.parametrize("selection", [[], ["-m", "hardware"]])
def test_on_a_machine_with_gpus_only_the_hardware_tests_find_them(tmp_path, selection):
    (tmp_path / "test_probe.py").write_text(PROBE)
    arguments = ["-m", "pytest", "-c", str(ROOT / "pyproject.toml"), "-p", "tests.conftest", "test_probe.py"]
    assert "1 passed" in launch(tmp_path, [*arguments, *selection], environment=simulator_environment())
