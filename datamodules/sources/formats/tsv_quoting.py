"""Tell whether a TSV file's double quotes enclose its cells or are text.

pandas and spreadsheets quote a cell that holds a quote, a tab or a line end, and double the quotes inside it. Excel
also quotes a cell that holds a comma, and R quotes all but numbers. Corpora such as GLUE quote nothing. So quotes
enclose cells only if one of those programs would have written exactly these lines.
"""

import re

from datamodules.errors import MetalmError

_INSIDE = r'"(?:[^"]++|"")*+'
# The sample may end within a quoted cell.
_CELL = re.compile(rf'(?P<quoted>{_INSIDE}"(?=[\t\n]|\Z))|(?P<unfinished>{_INSIDE}\Z)|[^\t\n]++')
_NUMBER = re.compile(r"[-+.\deE]+|NA|TRUE|FALSE")
_WITH_DOUBLED_QUOTES = re.compile(r'(?:^|\t)"[^"\t]*+(?:""[^"\t]*+)++"(?:\t|$)')


def are_cells_quoted(place: str, before: str, sample: str, width: int) -> bool:
    """`sample` is whole lines, from the first that has a quote. `before` is rows from above it.

    >>> [are_cells_quoted("a.tsv", "", row, 2) for row in ('"Say ""go"" now"\\t1', 'Say "go"\\t1', '"Go"\\t1\\nSo\\t0')]
    [True, False, False]
    """
    cells = list(_CELL.finditer(sample))
    plain = [cell[0] for cell in cells if cell.lastgroup is None]
    quoted = [cell[0] for cell in cells if cell.lastgroup == "quoted"]
    if any('"' in cell for cell in plain):
        return False
    if any('""' in cell[0] for cell in cells):
        return True
    if not quoted:
        return False
    if any("\t" in cell or "\n" in cell for cell in quoted):
        lines_are_rows = all(line.count("\t") == width - 1 for line in sample.split("\n") if line)
        # In a table of one column, any line can be a row.
        if width > 1 or not lines_are_rows:
            return not lines_are_rows
    elif not before and all(map(_NUMBER.fullmatch, plain)) and len(quoted) > 1:
        return True
    elif not all("," in cell for cell in quoted) or "," in before or any("," in cell for cell in plain):
        return False
    elif len(quoted) > 1:
        return True
    raise MetalmError(
        f"{place}: the quotes of {quoted[0]!r:.60} may enclose a cell, or may be part of its text. "
        "Set data.read.quoting=true if pandas or a spreadsheet wrote the file, and otherwise false."
    )


def has_quoted_cell(line: str) -> bool:
    """Whether a cell of this line is quoted, with doubled quotes inside."""
    return '""' in line and _WITH_DOUBLED_QUOTES.search(line) is not None
