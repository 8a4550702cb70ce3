"""The names, arguments, flags and YAML keys of commit 7f53269 are all still there."""

import functools
import re
from pathlib import Path

import pytest
import yaml

import metalm
from metalm.cli.main import main
from metalm.run_config.recipes import find_config
from tests.release import cases

RELEASED = cases.read(Path(__file__).parent / "v1/interface.json")
# Its settings were not those of the study that it is named after.
CORRECTED_RECIPES = {"bigscience"}


def test_every_name_keeps_its_arguments_with_their_positions_and_defaults():
    for name, released in RELEASED["names"].items():
        now = cases.arguments(functools.reduce(getattr, name.split("."), metalm))
        for argument, was in released.items():
            assert argument in now, f"{name} has lost {argument}"
            assert was["position"] in (None, now[argument]["position"]), f"{name} has moved {argument}"
            assert was["default"] in ("required", now[argument]["default"]), f"{name} has another default {argument}"


@pytest.mark.parametrize("command", RELEASED["flags"])
def test_every_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(RELEASED["flags"][command]) <= set(re.findall(r"--[\w.]+", capsys.readouterr().out))


def test_every_recipe_keeps_its_settings():
    for name, settings in RELEASED["recipes"].items():
        now = yaml.safe_load(Path(find_config(name)).read_text())
        assert now == settings or name in CORRECTED_RECIPES, name
