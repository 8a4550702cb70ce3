"""A report's tables as LaTeX."""

import shutil
import subprocess
from pathlib import Path

import pytest

from metalm.experiments.findings import Findings
from metalm.reports.exhibits import Number, Table
from metalm.reports.statistics import Interval
from tests.metalm.reports import synthetic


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


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdflatex"), reason="Needs pdflatex and booktabs, which .ci/run installs.")
def test_every_table_and_figure_compiles_and_the_summary_fits_a_page():
    Findings(synthetic.two_sizes()).save("study")
    odd_names = {r"50% & $x_1^2$ \input{y} #~": -0.05, "[<|*>] é": 0.0, "huge": None}
    Findings(synthetic.results(odd_names, budgets=[1.1], settings={"by": ["score"]})).save("odd")
    tables = [rf"\input{{{path}}}" for path in sorted(Path().glob("*/report_tables/*.tex"))]
    figures = [rf"\includegraphics{{{path}}}" for path in sorted(Path().glob("*/report_figures/*.pdf"))]
    assert len(tables) > 15 and len(figures) > 10
    lines = [
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}",
        r"\sbox0{\scriptsize\setlength\tabcolsep{3pt}\input{study/report_tables/summary.tex}}",
        r"\ifdim\wd0>6.5in \errmessage{The summary is \the\wd0 wide}\fi",
        *tables,
        *figures,
        r"\end{document}",
    ]
    Path("paper.tex").write_text("\n\n".join(lines))
    command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "-no-shell-escape", "paper.tex"]
    compiled = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    assert compiled.returncode == 0, compiled.stdout[-2000:]
    assert Path("paper.pdf").read_bytes().startswith(b"%PDF")
