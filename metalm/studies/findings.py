"""What an experiment's runs show, and what they do not."""

from collections.abc import Iterator, Mapping
from typing import Any, ClassVar

import numpy as np

from metalm.reports.report import Report
from metalm.reports.statistics import Interval, over_documents, over_seeds
from metalm.reports.tables import Table
from metalm.studies import plots
from metalm.studies.curves import tokens_to_reach
from metalm.studies.scoring import passage

Runs = list[dict[str, Any]]  # One arm's results, seed by seed.


def findings(runs: Mapping[str, Runs], baseline: str, seeds: list[int], data: Mapping[str, Any]) -> "Findings":
    arms = {
        name: _arm(own, runs[baseline]) | {"scored_under": data[name].validates_on.metadata.condition}
        for name, own in runs.items()
    }
    arms[baseline]["verdict"] = "baseline"
    others = [name for name in runs if name != baseline]
    return Findings(
        {
            "kind": "experiment",
            "baseline": baseline,
            "seeds": seeds,
            "tokens": runs[baseline][0]["tokens"],
            "arms": arms,
            "passages": {
                f"Each token's loss in {name}, against {baseline}": _passages(runs[name], runs[baseline], data[name])
                for name in others
            },
            "conclusions": [_conclusion(name, arms[name], baseline) for name in others],
        }
    )


def _arm(runs: Runs, baseline: Runs) -> dict[str, Any]:
    pairs = list(zip(runs, baseline, strict=True))
    seeds = over_seeds([own["loss"] - other["loss"] for own, other in pairs])
    by_document = np.mean(
        [np.subtract(own["document_losses"], other["document_losses"]) for own, other in pairs], axis=0
    )
    documents = over_documents(by_document, np.array(runs[0]["document_tokens"]))
    # A finding must survive both other seeds and other documents.
    sign = seeds.sign if seeds.sign == documents.sign else 0
    return {
        **{figure: [run[figure] for run in runs] for figure in ("loss", "perplexity", "bits_per_byte")},
        "difference": seeds._asdict(),
        "difference_over_documents": documents._asdict(),
        "verdict": {-1: "better", 0: "inconclusive", 1: "worse"}[sign],
        "tokens_to_baseline": [tokens_to_reach(own["curve"], other["loss"]) for own, other in pairs],
        "curves": [run["curve"] for run in runs],
    }


def _conclusion(name: str, arm: Mapping[str, Any], baseline: str) -> str:
    if len(arm["loss"]) == 1:
        return f"{name}: nothing can be concluded from one seed. Seeds alone often differ by more than arms do."
    if arm["verdict"] == "inconclusive":
        return f"{name}: nothing can be concluded. Its difference from {baseline} is within the noise."
    size = abs(arm["difference"]["mean"])
    return f"{name}: {arm['verdict']} than {baseline} by {size:.4f} nats per token, which is beyond the noise."


def _passages(runs: Runs, baseline: Runs, data: Any) -> list[Any]:
    def mean(results: Runs, chunk: str, at: str) -> float:
        return float(np.mean([result["passages"][chunk][at] for result in results]))

    return [
        passage(
            data.validates_on,
            "validation",
            int(chunk),
            {int(at): mean(baseline, chunk, at) - mean(runs, chunk, at) for at in losses},
        )
        for chunk, losses in sorted(runs[0]["passages"].items())[:2]
    ]


class Findings(Report):
    """The result of `experiment`."""

    _title: ClassVar[str] = "What helps training?"

    def _tables(self) -> list[Table]:
        arms, baseline, seeds = (self.data[name] for name in ("arms", "baseline", "seeds"))
        summary = [
            [
                name,
                f"{np.exp(np.mean(arm['loss'])):.3f}",
                "" if None in arm["bits_per_byte"] else f"{np.mean(arm['bits_per_byte']):.4f}",
                "" if name == baseline else str(Interval(**arm["difference"])),
                _reached(arm["tokens_to_baseline"], arm["curves"]),
            ]
            for name, arm in arms.items()
        ]
        details = [
            [
                name,
                arm["scored_under"],
                " ".join(f"{value:.2f}" for value in arm["perplexity"]),
                "" if name == baseline else str(Interval(**arm["difference_over_documents"])),
            ]
            for name, arm in arms.items()
        ]
        title = f"Means over the seeds {', '.join(map(str, seeds))}, on the same {self.data['tokens']:,} text tokens"
        difference = f"loss minus {baseline}"
        return [
            Table(
                title,
                ["arm", "perplexity", "bits per byte", f"{difference} [95%, seeds]", f"tokens to reach {baseline}"],
                summary,
            ),
            Table("Each seed", ["arm", "scored under", "perplexity", f"{difference} [95%, documents]"], details),
        ]

    def _figures(self) -> dict[str, Any]:
        arms, baseline = self.data["arms"], self.data["baseline"]
        differences = {name: Interval(**arm["difference"]) for name, arm in arms.items() if name != baseline}
        label = f"loss minus that of {baseline} (nats per token, 95% over seeds)"
        return {
            "Validation loss of each arm and seed": plots.curves(
                {n: arm["curves"] for n, arm in arms.items()}, baseline
            ),
            "Each arm's difference from the baseline, with its interval": plots.intervals(differences, label),
        }

    def _scalars(self) -> Iterator[tuple[str, float, int]]:
        for name, arm in self.data["arms"].items():
            yield f"experiment/difference/{name}", arm["difference"]["mean"], 0
            for seed, curve in zip(self.data["seeds"], arm["curves"], strict=True):
                yield from ((f"loss_by_text_tokens/{name}/seed-{seed}", loss, tokens) for tokens, loss in curve)


def _reached(tokens: list[float | None], curves: list[Any]) -> str:
    reached = [count for count in tokens if count is not None]
    if len(reached) == len(tokens):
        early = any(count == curve[0][0] for count, curve in zip(tokens, curves, strict=True))
        return f"{'at most ' if early else ''}{np.mean(reached):,.0f}"
    return f"only {len(reached)} of {len(tokens)} seeds" if reached else "not reached"
