"""The parts of a report's page. It is one file, with no script and no request."""

import base64
import html
import io
from collections.abc import Mapping, Sequence
from typing import Any

from matplotlib.figure import Figure

from datamodules.errors import printable
from metalm.reports.tables import Table

_FULL_COLOUR = 2.0  # The change in a token's loss, in nats, at which its colour is strongest.
_STYLE = """
.metalm{font:15px/1.5 system-ui,sans-serif;color:#1c2430;background:#fff;max-width:66em;margin:auto;padding:1em;
overflow-wrap:break-word}.metalm h1{font-size:1.6em;margin:.3em 0}.metalm h2{font-size:1.15em;margin:1.5em 0 .4em}
.metalm .answer{font-size:1.15em;background:#f1f5fa;border-left:4px solid #2576dc;padding:.6em .9em}
.metalm dl{display:grid;grid-template-columns:fit-content(30%) minmax(0,1fr);gap:.15em 1em;margin:0;font-size:.93em}
.metalm dt{color:#566070}.metalm dd{margin:0}.metalm .note{color:#566070;font-size:.9em;margin:.4em 0}
.metalm .figures{display:grid;grid-template-columns:repeat(auto-fill,minmax(min(100%,24em),1fr));gap:1em;
align-items:start;margin-top:1em}.metalm figure{margin:0}.metalm img{width:100%}
.metalm .scroll{overflow-x:auto}.metalm table{border-collapse:collapse;font-variant-numeric:tabular-nums}
.metalm td,.metalm th{padding:.25em .7em;border-bottom:1px solid #dde2e8;text-align:left;white-space:nowrap}
.metalm th{white-space:normal;vertical-align:bottom}.metalm .number{text-align:right}
.metalm pre{font:13px/1.7 ui-monospace,monospace;white-space:pre-wrap;overflow-wrap:anywhere;color:inherit;
background:#fff;border-left:3px solid #dde2e8;padding-left:1em}.metalm .metadata{color:#66707e;font-style:italic}
"""


def body(title: str, parts: Sequence[str]) -> str:
    inside = "\n".join([f"<h1>{_escape(title)}</h1>", *parts])
    return f'<style>{_STYLE}</style><div class="metalm">{inside}</div>'


def document(title: str, content: str) -> str:
    return (
        '<!doctype html>\n<html lang="en"><meta charset="utf-8">'
        f'<meta name="viewport" content="width=device-width,initial-scale=1"><title>{_escape(title)}</title>'
        f"{content}</html>\n"
    )


def paragraph(text: str, style: str = "") -> str:
    return f'<p class="{style}">{_escape(text)}</p>' if text else ""


def facts(title: str, entries: Sequence[tuple[str, str]]) -> str:
    items = "".join(f"<dt>{_escape(label)}</dt><dd>{_escape(text)}</dd>" for label, text in entries)
    return f"<h2>{_escape(title)}</h2><dl>{items}</dl>" if entries else ""


def table(shown: Table) -> str:
    styles = [' class="number"' if shown.is_numeric(index) else "" for index in range(len(shown.columns))]

    def row(tag: str, cells: Sequence[str]) -> str:
        inside = "".join(f"<{tag}{style}>{_escape(cell)}</{tag}>" for style, cell in zip(styles, cells, strict=True))
        return f"<tr>{inside}</tr>"

    rows = row("th", shown.columns) + "".join(row("td", cells) for cells in shown.shown_rows())
    note = paragraph(shown.note, "note")
    return f'<h2>{_escape(shown.title)}</h2><div class="scroll"><table>{rows}</table></div>{note}'


def figures(by_caption: Mapping[str, Figure]) -> str:
    inside = "".join(_figure(caption, figure) for caption, figure in by_caption.items())
    return f'<div class="figures">{inside}</div>' if inside else ""


def passages(title: str, found: Sequence[Sequence[Any]]) -> str:
    legend = f"{_coloured('Blue', 1.5)} tokens became easier and {_coloured('orange', -1.5)} ones harder."
    texts = ""
    for passage in found:
        spans = "".join(_coloured(text, gain) for text, gain in passage)
        texts += f"<pre>{spans}</pre>"
    return f"<h2>{_escape(title)}</h2><p>{legend} Point at one for its change in loss.</p>{texts}"


def _figure(caption: str, figure: Figure) -> str:
    image = io.BytesIO()
    figure.savefig(image, format="svg", metadata={"Date": None})
    source = "data:image/svg+xml;base64," + base64.b64encode(image.getvalue()).decode()
    text = _escape(caption)
    return f'<figure><img alt="{text}" src="{source}"><figcaption class="note">{text}</figcaption></figure>'


def _coloured(text: str, gain: Any) -> str:
    if gain is None:
        return _escape(text)
    if gain == "metadata":
        return f'<span class="metadata">{_escape(text)}</span>'
    colour = "37,118,220" if gain > 0 else "235,125,20"
    strength = 0.7 * min(abs(gain) / _FULL_COLOUR, 1)
    return f'<span style="background:rgba({colour},{strength:.2f})" title="{-gain:+.2f} nats">{_escape(text)}</span>'


def _escape(text: str) -> str:
    return html.escape(printable(text))
