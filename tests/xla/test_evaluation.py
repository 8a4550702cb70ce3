import pytest

from tests.metalm.evaluation.devices import losses
from tests.xla.harness import counters


def assert_fixed_shapes_and_the_losses_of_the_cpu(folder, devices):
    fallbacks = counters()[2]
    xla = {"accelerator": "xla", "devices": devices}
    assert losses(folder, xla) == pytest.approx(losses(folder, {"accelerator": "cpu"}), rel=1e-4)
    compiled = counters()[0]
    losses(folder, xla, count=100)
    assert counters()[0] == compiled
    assert counters()[2] == fallbacks


def test_more_items_compile_nothing_more(gpt2):
    assert_fixed_shapes_and_the_losses_of_the_cpu(gpt2, devices=1)
