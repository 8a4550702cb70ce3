"""An experiment's report: the data of report.json, and the looks that the experiment's folder keeps."""

import json
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar

import pandas as pd
from lightning.pytorch.utilities import rank_zero_only

from datamodules.errors import MetalmError
from datamodules.files import resolve_url, write_file
from datamodules.upgrading import looks_before
from metalm.evaluation.breakdowns import GIVEAWAY
from metalm.experiments.analysis import Look, SettingEffects, analyse
from metalm.experiments.figures import figures_of
from metalm.experiments.results import Results, SettingResult
from metalm.experiments.tables import details_of, tables_of
from metalm.experiments.wording import Study, answer, arm_sentences, keys_at_edge, setup_of, warnings_of, within
from metalm.reports.exhibits import Plot, Table
from metalm.reports.report import Report


def write_report(results: Results, root: str, output: str | None = None) -> "Findings":
    """Analyse the results as the next look at the experiment in `root`, and save the report there or in `output`."""
    looks = _read_looks(f"{root}/looks.json")
    report = Findings(results, looks or _read_looks(f"{root}/report.json", looks_before))
    if len(report.data["looks"]) > len(looks):  # A report with no new look can be made from a read-only folder.
        rank_zero_only(write_file)(f"{root}/looks.json", json.dumps(report.data["looks"], indent=1).encode())
    report.save(output or root)
    return report


def _read_looks(url: str, entries: Callable[[Any], list[Any]] = list) -> list[Look]:
    filesystem, path = resolve_url(url)
    if not filesystem.exists(path):
        return []
    try:
        return [Look(**look) for look in entries(json.loads(filesystem.cat_file(path)))]
    except (ValueError, TypeError, KeyError) as error:
        raise MetalmError(f"{url} is damaged: {error}. Remove it, and this counts as the first look.") from error


class Findings(Report):
    """The result of `experiment`."""

    _title: ClassVar[str] = "What helps training?"
    _format_version: ClassVar[int] = 3

    def __init__(self, results: Results, earlier_looks: Sequence[Look] = ()) -> None:
        self._study = study = Study(results, analyse(results, earlier_looks))
        shows_metadata = any(arm.scored_under == "real" for *_, arm in study.arms)
        settings = {name: _setting_data(results.settings[name], each) for name, each in study.settings.items()}
        data = {
            "kind": "experiment",
            "answer": answer(study),
            "baseline": results.baseline,
            "seeds": results.seeds,
            "measure": results.measure,
            "unit": results.unit,
            "effect": results.effect,
            "level": min(arm.level for *_, arm in study.others),
            "looks": study.looks,
            **settings.pop("", {}),
            "across": settings,
            "trends": study.trends,
            "passages": {
                within(title, name): passages
                for name, setting in results.settings.items()
                for title, passages in setting.passages.items()
            },
            "conclusions": [*arm_sentences(study), *warnings_of(study)],
            "notes": study.notes + [GIVEAWAY] * shows_metadata,
        }
        super().__init__(data)

    def _remarks(self) -> list[str]:
        return [*warnings_of(self._study), *self._study.notes]

    def _setup(self) -> list[tuple[str, str]]:
        return setup_of(self._study)

    def _tables(self) -> list[Table]:
        return tables_of(self._study)

    def _details(self) -> dict[str, pd.DataFrame]:
        return details_of(self._study)

    def _figures(self) -> list[Plot]:
        return figures_of(self._study)

    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        for setting, name, arm in self._study.arms:
            run = f"{setting}/{name}".removeprefix("/")
            yield f"experiment/difference/{run}", arm.difference.mean, 0
            for seed, curve in zip(self._study.results.seeds, arm.curves, strict=False):
                yield from ((f"loss_by_text_tokens/{run}/seed-{seed}", loss, int(tokens)) for tokens, loss in curve)
            for task, effects in self._study.settings[setting].tasks.items():
                yield from (
                    (f"{task}/{metric}/{run}", each.values.mean(), 0) for metric, each in effects.arms[name].items()
                )


def _setting_data(setting: SettingResult, effects: SettingEffects) -> dict[str, Any]:
    arms = {name: {"settings": arm.settings, "history": arm.history} for name, arm in setting.arms.items()}
    return {
        "tokens": effects.splits["validation"].tokens,
        "setup": {**setting.setup, "overrides": setting.overrides, "arms": arms},
        "tuning": {"trials": setting.trials, "chosen": setting.tuned, "at_edge": keys_at_edge(setting)},
        **vars(effects),
    }
