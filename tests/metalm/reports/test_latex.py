"""A report's tables as LaTeX."""

from metalm.reports.exhibits import Number, Table
from metalm.reports.statistics import Interval


def test_names_stay_text_and_numbers_get_minus_signs():
    rows = [["[a-b] <x_1> & 5%", Interval(-0.5, -1, 0)], [r"*\input{y}|", Number(None)]]
    assert Table("Loss\nby arm", ["arm #", "change"], rows).latex().splitlines() == [
        "% Loss by arm",
        r"\begin{tabular}{lr}",
        r"\toprule",
        r"arm \# & change \\",
        r"\midrule",
        r"{[}a-b{]} \textless{}x\_1\textgreater{} \& 5\% & $-$0.5000 {[}$-$1.0000, +0.0000{]} \\",
        r"{*}\textbackslash{}input\{y\}\textbar{} &  \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]
