"""CSV, TSV and Excel workbooks. Every cell stays the string that it is."""

import csv
import datetime
import io
import itertools
import re
import tempfile
import zipfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import IO, Any, NamedTuple

from datamodules.errors import MetalmError
from datamodules.read.decoding import HEAD_BYTES, DamagedLine, TextFile, decompressed
from datamodules.read.files import hinted_split
from datamodules.read.options import CorpusOptions, ReadOptions
from datamodules.read.records import (
    MAX_RECORD_CHARACTERS,
    MAX_RECORD_VALUES,
    BadRecord,
    Record,
    is_unicode,
    loose_name,
    match_names,
    too_large,
)

_INSIDE = r'"(?:[^"]++|"")*+'
# The sample may end within a quoted cell.
_CELL = re.compile(rf'(?P<quoted>{_INSIDE}"(?=[\t\n]|\Z))|(?P<unfinished>{_INSIDE}\Z)|[^\t\n]++')
_NUMBER = re.compile(r"[-+.\deE]+|NA|TRUE|FALSE")
_WITH_DOUBLED_QUOTES = re.compile(r'(?:^|\t)"[^"\t]*+(?:""[^"\t]*+)++"(?:\t|$)')

_DELIMITERS = ",\t;|"
_SEPARATOR_HINT = re.compile(r'"?sep=(.)"?\n', re.IGNORECASE)
_SAMPLE_ROWS = 40
_MAX_TITLE_ROWS = 10
_LONG_NAME = 64
# Up to three words with no full stop, as in `question`, `source_text` or `Answer (German):`.
_LIKE_A_NAME = re.compile(r"(?=.{1,32}$)#? ?[^\W\d](?:[\w\-/:#()\[\]]|\.\w)*(?: [\w\-/:#()\[\]]+){0,2}")

# Its first line's number, its cells or the reason why it has none, and its text. It is a plain tuple for speed.
_Row = tuple[int, list[str] | str, str]
_Lines = Iterator[tuple[int, str]]

_QUOTED_AMONG_LITERAL = "a cell is quoted, but in other rows quotes are text (set data.read.quoting to true or false)"
_CHOOSE = "Name the sheet to read in data.read.sheet, or save each sheet as a file of its own."


def are_cells_quoted(place: str, before: str, sample: str, width: int) -> bool:
    """`sample` is whole lines, from the first that has a quote. `before` is rows from above it.

    pandas and spreadsheets quote a cell that holds a quote, a tab or a line end, and double the quotes inside it. Excel
    also quotes a cell that holds a comma, and R quotes all but numbers. Corpora such as GLUE quote nothing. So quotes
    enclose cells only if one of those programs would have written exactly these lines.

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


class NoHeader(MetalmError):
    """No row of a table names any of the expected fields."""


@dataclass(frozen=True)
class Dialect:
    """`padded` means that a space follows each delimiter, as in `a, "b"`."""

    delimiter: str
    quoting: bool | None  # None in a TSV file, whose rows will show it.
    padded: bool = False

    def split(self, line: str) -> list[str]:
        """The cells of one line, however odd its quotes."""
        if not self.quoting:
            return line.split(self.delimiter)
        return next(csv.reader([line.replace("\r", " ")], delimiter=self.delimiter, skipinitialspace=True), [])


@dataclass(frozen=True)
class TableLayout:
    """`header` is the header's cells as written, and `skip` the number of lines up to the first row of data."""

    dialect: Dialect
    names: list[str]
    header: list[str] | None
    skip: int


class _Candidate(NamedTuple):
    """A row that may be the header."""

    hits: int  # How many of the expected fields it names.
    dialect: Dialect
    row: int


def find_layout(name: str, head: str, is_tsv: bool, options: ReadOptions, expected: Sequence[str]) -> TableLayout:
    """Find a table's delimiter, quoting and header from its first lines.

    The expected fields' names decide. A sniffer, such as CleverCSV, cuts a column of prose at its commas or spaces.
    """
    # Excel writes the delimiter on a line of its own when asked to.
    hint = _SEPARATOR_HINT.match(head)
    start = 1 if hint else 0
    lines = head.split("\n")[start : start + _SAMPLE_ROWS]
    if options.delimiter:
        delimiters = [options.delimiter]
    elif hint:
        delimiters = [hint[1]]
    else:
        default_delimiter = "\t" if is_tsv else ","
        delimiters = [default_delimiter, *(each for each in _DELIMITERS if each != default_delimiter)]
    dialects = []
    for delimiter in delimiters:
        usual_quoting = None if is_tsv and delimiter == "\t" else True
        dialects.append(Dialect(delimiter, usual_quoting if options.quoting is None else options.quoting))
    if options.columns:
        return _headerless(lines, start, dialects, options.columns)
    default_columns = CorpusOptions.of(options).default_columns
    if is_tsv and default_columns and not _has_header(name, lines, dialects[0], expected):
        # Test data may lack the column of answers.
        width = max(len(dialects[0].split(line)) for line in lines)
        return TableLayout(dialects[0], list(default_columns[:width]), None, start)

    dialect, row = _by_names(name, lines, dialects, expected) if expected else _by_shape(lines, dialects)
    _require_titles_above(name, lines, dialect, row, start)
    cells = lines[row].split(dialect.delimiter)
    # No one types quotes around every name of a header: a program that quotes cells wrote this file.
    all_quoted = all(re.fullmatch(r'".*"', cell.strip()) for cell in cells if cell)
    quoting = True if all_quoted and dialect.quoting is None else dialect.quoting
    padded = len(cells) > 1 and all(cell.startswith(" ") for cell in cells[1:]) and not cells[0].startswith(" ")
    dialect = Dialect(dialect.delimiter, quoting, padded)
    header = [cell.strip() for cell in dialect.split(lines[row])]
    header_line = start + row + 1
    names = match_names(header, expected, f"{name}, line {header_line}")
    return TableLayout(dialect, _distinct(names), header, skip=header_line)


def _has_header(name: str, lines: list[str], dialect: Dialect, expected: Sequence[str]) -> bool:
    """For a table that needs none. A first row that may be either a header or an example is refused."""
    wanted = {loose_name(field) for field in expected}
    rows = [[cell.strip().strip('"') for cell in dialect.split(line)] for line in lines if line.strip()]
    hits = [len(wanted.intersection(map(loose_name, cells))) for cells in rows[: _MAX_TITLE_ROWS + 1]]
    first, *others = rows or [[]]
    # One field's name beside a cell of prose is no header, but an answer that happens to be the word "text".
    if max(hits, default=0) > 1 or (any(hits[:1]) and not any(" " in cell for cell in first)):
        return True
    # pandas numbers the columns that have no names.
    is_like_names = all(_LIKE_A_NAME.fullmatch(cell) for cell in first if cell) or first == ["0", "1"]
    recurs = any(cell and cell == below for cells in others for cell, below in zip(first, cells, strict=False))
    if is_like_names and others and not recurs:
        raise MetalmError(
            f"{name}: the first row, {first}, may be a header or an example. If it is a header, name its columns in "
            "data.input_template and data.target_template. If not, name them in data.read.columns, as [text,label]."
        )
    return False


def _require_titles_above(name: str, lines: list[str], dialect: Dialect, row: int, start: int) -> None:
    """Rows above the header are titles if they are narrower than it, or if an empty row sets them apart."""
    *above, width = (sum(1 for cell in dialect.split(line) if cell.strip()) for line in lines[: row + 1])
    if above and above[-1] and max(above) >= width:
        raise MetalmError(
            f"{name}, line {start + row + 1}: this may be the header, but the rows above it may be records. "
            "Remove those rows, or set data.read.columns if the table has no header."
        )


def _headerless(lines: list[str], start: int, dialects: list[Dialect], columns: Sequence[str]) -> TableLayout:
    # The last line of the sample may be cut short.
    sample = [line for line in lines[:-1] or lines if line.strip()]
    fitting = (each for each in dialects if all(len(each.split(line)) == len(columns) for line in sample))
    # Prose has commas: a TSV without tabs, or a table of one column, is not to be cut at them.
    dialect = dialects[0] if dialects[0].delimiter == "\t" or len(columns) == 1 else next(fitting, dialects[0])
    for row, line in enumerate(lines):
        if [loose_name(cell) for cell in dialect.split(line)] == [loose_name(column) for column in columns]:
            return TableLayout(dialect, list(columns), dialect.split(line), start + row + 1)
        if line.strip():
            break
    return TableLayout(dialect, list(columns), None, start)


def _by_names(name: str, lines: list[str], dialects: list[Dialect], expected: Sequence[str]) -> tuple[Dialect, int]:
    """The header is the first row that names the most of the expected fields."""
    wanted = {loose_name(field) for field in expected}
    candidates = []
    for dialect in dialects:
        widths_above: list[int] = []
        for row, line in enumerate(lines):
            cells = [loose_name(cell.strip().strip('"')) for cell in dialect.split(line) if cell.strip()]
            hits = len(wanted.intersection(cells))
            # Below rows as wide as itself, or beside prose, one matching cell is data that happens to say "text".
            is_widest = max(widths_above, default=1) < max(len(cells), 2)
            under_titles = is_widest and all(len(cell) < _LONG_NAME for cell in cells)
            if hits > 1 or (hits == 1 and (not widths_above or under_titles)):
                candidates.append(_Candidate(hits, dialect, row))
            if cells:
                widths_above.append(len(cells))
            # Tabs are rare in prose, so below a row that has them, no other delimiter is believed.
            if len(widths_above) > _MAX_TITLE_ROWS or (dialect.delimiter != "\t" and "\t" in line.strip()):
                break
    best = max(candidates, key=lambda candidate: (candidate.hits, -candidate.row), default=None)
    if best is None:
        dialect, row = _by_shape(lines, dialects)
        shown = ", ".join(repr(cell[:40]) for cell in dialect.split(lines[row])[:20])
        setting = "delimiter" if is_unicode("".join(lines)) else "encoding"
        raise NoHeader(
            f"{name}: no column is named {expected[0]!r}; line {row + 1} has {shown}. Name one of those as the field, "
            f"or set data.read.columns if the table has no header, or data.read.{setting}."
        )
    return best.dialect, best.row


def _by_shape(lines: list[str], dialects: list[Dialect]) -> tuple[Dialect, int]:
    """With no names to go by, the header is the first row of several cells, by the delimiter that most rows have."""
    rows = [row for row, line in enumerate(lines) if line.strip()] or [0]
    divided = {dialect: [row for row in rows if len(dialect.split(lines[row])) > 1] for dialect in dialects}
    dialect = max(dialects, key=lambda each: len(divided[each]))
    # In a table of one column, a few rows with commas do not make a header.
    if 2 * len(divided[dialect]) <= len(rows):
        return dialects[0], rows[0]
    return dialect, next((row for row in rows if sum(map(bool, dialect.split(lines[row]))) > 1), rows[0])


def _distinct(names: list[str]) -> list[str]:
    """Name the unnamed columns, such as pandas' index, and number repeats. Spreadsheets pad with empty columns."""
    named = list(names)
    while named and not named[-1]:
        named.pop()
    distinct: dict[str, None] = {}
    for number, name in enumerate(named, 1):
        if not name:
            distinct[f"column {number}"] = None
        elif name in distinct:
            distinct[f"{name} {number}"] = None
        else:
            distinct[name] = None
    if len(distinct) == len(named):
        return list(distinct)
    # A numbered name was already another column's, so all are numbered.
    return [f"{name} {number}" for number, name in enumerate(named, 1)]


def read_table(
    file: TextFile, is_tsv: bool, options: ReadOptions, expected: Sequence[str]
) -> Iterator[Record | BadRecord]:
    if not file.head.strip():
        if all(line.isspace() for line in file.lines()):
            return
        raise MetalmError(f"{file.name}: the table starts with thousands of blank lines. Remove them.")
    # The module's limit is global, and 131,072 characters unless raised.
    csv.field_size_limit(max(csv.field_size_limit(), MAX_RECORD_CHARACTERS + 1))
    layout = find_layout(file.name, file.head, is_tsv, options, expected)
    lines = _within_limits(file, layout.dialect)
    for number, line in itertools.islice(lines, layout.skip):
        if number == layout.skip and isinstance(line, DamagedLine):
            raise MetalmError(f"{file.name}, line {number}: in the header, {line.cause}.")
    if layout.dialect.quoting is None:
        rows = _tsv_rows(file, lines, layout)
    elif layout.dialect.quoting:
        rows = _quoted_rows(file.name, lines, layout.dialect)
    else:
        rows = (_literal_row(number, line, layout.dialect) for number, line in lines)
    width = len(layout.names)
    for number, cells, raw in rows:
        place = f"{file.name}, line {number}"
        if isinstance(cells, str):
            yield BadRecord(place, cells, raw)
        elif not _holds_data(cells, layout):
            continue
        elif len(cells) < width or any(cell.strip() for cell in cells[width:]):
            yield BadRecord(place, _wrong_width(len(cells), layout), raw)
        else:
            yield Record(place, dict(zip(layout.names, cells, strict=False)))


def _holds_data(cells: list[str], layout: TableLayout) -> bool:
    """False for an empty row, and for a repeat of the header, as where files were joined."""
    return any(cell.strip(" \t\x1a") for cell in cells) and (cells != layout.header or len(cells) == 1)


def _wrong_width(count: int, layout: TableLayout) -> str:
    names = "the header names" if layout.header else "data.read.columns names"
    cells = "cell" if count == 1 else "cells"
    cause = f"the row has {count} {cells}, but {names} {len(layout.names)}"
    return cause if layout.dialect.quoting else f"{cause} (if quotes enclose cells, set data.read.quoting=true)"


def _within_limits(file: TextFile, dialect: Dialect) -> _Lines:
    for number, line in enumerate(file.lines(), 1):
        if len(line) > MAX_RECORD_VALUES and line.count(dialect.delimiter) > MAX_RECORD_VALUES:
            raise MetalmError(
                f"{file.name}, line {number}: the line has more than the limit of {MAX_RECORD_VALUES:,} delimiters. "
                "Split it into smaller records."
            )
        yield number, line


def _tsv_rows(file: TextFile, lines: _Lines, layout: TableLayout) -> Iterator[_Row]:
    """Rows without a quote read the same either way. Those from the first quote on show whether cells are quoted."""
    sample: list[tuple[int, str]] = []
    size = 0
    for number, line in lines:
        if not sample and '"' not in line:
            yield _literal_row(number, line, layout.dialect)
            continue
        sample.append((number, line))
        size += len(line)
        if size > HEAD_BYTES:
            break
    if not sample:
        return
    first, _ = sample[0]
    before = "\n".join(file.head.split("\n")[layout.skip : first - 1])
    text = "".join(line for _, line in sample)
    rest = itertools.chain(sample, lines)
    if are_cells_quoted(f"{file.name}, line {first}", before, text, len(layout.names)):
        yield from _quoted_rows(file.name, rest, layout.dialect)
        return
    for number, line in rest:
        _, cells, raw = _literal_row(number, line, layout.dialect)
        yield number, _QUOTED_AMONG_LITERAL if has_quoted_cell(raw) else cells, raw


def _literal_row(number: int, line: str, dialect: Dialect) -> _Row:
    raw = line.removesuffix("\n")
    if isinstance(line, DamagedLine):
        return number, line.cause, raw
    cells = raw.split(dialect.delimiter)
    if dialect.padded:
        cells[1:] = [cell.removeprefix(" ") for cell in cells[1:]]
    return number, cells, raw


def _quoted_rows(name: str, lines: _Lines, dialect: Dialect) -> Iterator[_Row]:
    held: list[str] = []
    first = size = 0

    def feed() -> Iterator[str]:
        nonlocal first, size
        for number, line in lines:
            if not held:
                first = number
                size = 0
            held.append(line)
            size += len(line)
            if size > MAX_RECORD_CHARACTERS or len(held) > MAX_RECORD_VALUES:
                raise too_large(f"{name}, line {first}", "Look for a quote that is never closed.")
            yield line

    reader = csv.reader(feed(), delimiter=dialect.delimiter, skipinitialspace=dialect.padded, strict=True)
    while True:
        cells: list[str] | str
        try:
            cells = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            # Such a quote has swallowed rows, and skipping them as one bad record would hide how many.
            if len(held) > 1:
                raise MetalmError(
                    f"{name}, line {first}: a quote opens in this row and is not properly closed by line "
                    f"{first + len(held) - 1}. Mend it, or set data.read.quoting=false if quotes are text."
                ) from None
            cells = "a quote is out of place (if quotes are text, set data.read.quoting=false)"
            if "new-line" in str(error):
                cells = "a cell without quotes holds a carriage return"
        damage = next((line.cause for line in held if isinstance(line, DamagedLine)), None)
        yield first, damage or cells, "".join(held).removesuffix("\n")
        held.clear()


def read_workbook(
    name: str, stream: IO[bytes], options: ReadOptions, expected: Sequence[str]
) -> Iterator[Record | BadRecord]:
    import openpyxl

    # A workbook's texts are all held in memory, so together they get the limit of one record.
    parts = zipfile.ZipFile(stream).infolist()
    if any(part.file_size > MAX_RECORD_CHARACTERS for part in parts if "sharedStrings" in part.filename):
        raise too_large(name, "A workbook counts as one record. Save it as CSV.")
    sheets = openpyxl.load_workbook(stream, read_only=True, data_only=True).worksheets
    for sheet in sheets:
        sheet.reset_dimensions()  # Some programs write a wrong size, which would cut the sheet short.
    as_csv = replace(options, delimiter=",", quoting=True)
    for sheet in _tables(name, sheets, as_csv, expected):
        with tempfile.TemporaryFile() as table:
            text = io.TextIOWrapper(table, "utf-8", newline="")
            csv.writer(text).writerows(_rows(sheet))
            text.flush()
            table.seek(0)
            head, content = decompressed(table)
            file = TextFile(name if len(sheets) == 1 else f"{name}, sheet {sheet.title!r}", head, content, "utf-8")
            yield from read_table(file, is_tsv=False, options=as_csv, expected=expected)


def _tables(name: str, sheets: list[Any], options: ReadOptions, expected: Sequence[str]) -> list[Any]:
    """The sheets that hold records. A short one that has other columns, and fewer, is a cover or notes."""
    if options.sheet is not None:
        titles = [sheet.title for sheet in sheets]
        if options.sheet not in titles:
            raise MetalmError(f"{name}: there is no sheet {options.sheet!r}. Set data.read.sheet to one of {titles}.")
        return [sheets[titles.index(options.sheet)]]
    samples = {sheet: list(itertools.islice(filter(any, _rows(sheet)), _SAMPLE_ROWS)) for sheet in sheets}
    sheets = [sheet for sheet in sheets if samples[sheet]]
    if len(sheets) < 2:
        return sheets
    columns = {sheet: _columns(f"{name}, sheet {sheet.title!r}", sheet, options, expected) for sheet in sheets}
    text_field = next((field for field in expected if any(field in names for names in columns.values())), None)
    tables = [sheet for sheet in sheets if text_field is None or text_field in columns[sheet]]
    width = min(len(columns[sheet]) for sheet in tables)
    for sheet in sheets:
        is_cover = len(samples[sheet]) < _SAMPLE_ROWS and all(sum(map(bool, row)) < width for row in samples[sheet])
        if sheet not in tables and not is_cover:
            doubt = f"has no column {text_field!r}, but may hold records"
        elif sheet in tables and len(tables) > 1 and sheet.sheet_state != "visible":
            doubt = "is hidden, and may not be meant as data"
        elif sheet in tables and len(tables) > 1 and hinted_split(sheet.title) not in (None, "train"):
            doubt = "may be another split than the others"
        else:
            continue
        raise MetalmError(f"{name}: the sheet {sheet.title!r} {doubt}. {_CHOOSE}")
    return tables


def _columns(name: str, sheet: Any, options: ReadOptions, expected: Sequence[str]) -> list[str]:
    head = io.StringIO()
    csv.writer(head, lineterminator="\n").writerows(itertools.islice(_rows(sheet), _SAMPLE_ROWS))
    try:
        return find_layout(name, head.getvalue(), False, options, expected).names
    except NoHeader:
        return []


def _rows(sheet: Any) -> Iterator[list[str]]:
    width = 0
    for row in sheet.iter_rows(values_only=True):
        width = max(width, len(row))
        yield [*map(_cell, row), *[""] * (width - len(row))]


def _cell(value: Any) -> str:
    if isinstance(value, datetime.datetime):
        return value.isoformat().removesuffix("T00:00:00")
    return "" if value is None else str(value)
