"""The names, arguments, flags and YAML keys of the released commits are all still there."""

import functools
import re
from pathlib import Path

import pytest
import yaml

import metalm
from metalm.cli.main import main
from metalm.recipes import find_config
from tests.release import cases

RELEASES = {version: cases.read(Path(__file__).parent / version / "interface.json") for version in ("v1", "v2")}
# Its settings were not those of the study that it is named after.
CORRECTED_RECIPES = {("v1", "bigscience")}
ON_ONE_DEVICE = {"metadata_study", "meco_study"}  # Their runs share the GPUs. CHANGELOG.md has the upgrade step.
REMOVED_RECIPES = {"conditions"}  # CHANGELOG.md has the upgrade step.
# None now stands for the released default, so that a value which was given can be told from it. For
# `add_characters` it is a new default, with an upgrade step.
DEFAULT_TO_NONE = {"learning_rate", "weight_decay", "betas", "add_characters", "batch_tokens"}


@pytest.mark.parametrize("version", RELEASES)
def test_every_name_keeps_its_arguments_with_their_positions_and_defaults(version):
    for name, released in RELEASES[version]["names"].items():
        now = cases.arguments(functools.reduce(getattr, name.split("."), metalm))
        for argument, was in released.items():
            assert argument in now, f"{name} has lost {argument}"
            assert was["position"] in (None, now[argument]["position"]), f"{name} has moved {argument}"
            allowed = (was["default"], "None") if argument in DEFAULT_TO_NONE else (was["default"],)
            is_kept = was["default"] == "required" or now[argument]["default"] in allowed
            assert is_kept, f"{name} has another default {argument}"


@pytest.mark.parametrize("command", RELEASES["v2"]["flags"])
def test_every_command_keeps_its_flags(command, capsys):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    released = {flag for release in RELEASES.values() for flag in release["flags"].get(command, ())}
    assert released <= set(re.findall(r"--[\w.]+", capsys.readouterr().out))


@pytest.mark.parametrize("version", RELEASES)
def test_every_recipe_keeps_its_settings(version):
    for name, settings in RELEASES[version]["recipes"].items():
        if name in REMOVED_RECIPES:
            continue
        now = yaml.safe_load(Path(find_config(name)).read_text())
        if name in ON_ONE_DEVICE:
            assert now["trainer"].pop("devices") == 1
        assert now == settings or (version, name) in CORRECTED_RECIPES, name
