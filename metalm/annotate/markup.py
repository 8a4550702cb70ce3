"""Raw HTML to plain text, with its title and a span for each tag."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

from selectolax.lexbor import LexborHTMLParser, LexborNode

MAX_DEPTH = 512
# Keeps an annotated page within what the readers accept as one record.
MAX_TAGS = 250_000


def _tags(names: str) -> frozenset[str]:
    return frozenset(names.split())


_DROPPED = _tags("script style noscript template iframe noembed noframes svg title link meta")
_BLOCKS = _tags(
    "address article aside blockquote body caption center dd details dialog dir div dl dt fieldset figcaption figure "
    "footer form h1 h2 h3 h4 h5 h6 header hgroup hr legend li listing main menu nav ol option p pre section summary "
    "table tbody textarea tfoot thead tr ul xmp"
)
_CELLS = _tags("td th")
_VERBATIM = _tags("pre textarea listing xmp")
_SEPARATORS = _BLOCKS | _CELLS | {"br"}
# Void, closed by the next of their kind, or holding raw text: repeating these does not deepen a page.
_FLAT = _tags(
    "area base br col embed hr img input link meta param source track wbr a p td th tr tbody thead tfoot "
    "option html head body script style title textarea"
)
_LISTS = {"li": "ul", "dt": "dl", "dd": "dl"}
# Left open, these are copied into every block that follows.
_FORMATTING = _tags("b big code em font i nobr s small strike strong tt u")
_MAX_UNCLOSED = 16
_SPACES = " \t\n\r\f"
_SPACE_RUN = re.compile(f"[{_SPACES}]+")
_TAG = re.compile(r"<(/?)([a-zA-Z][^\s/<>]*+)[^<>]*+>")
_TAGS_WORTH_CHECKING = 4_000  # A page with fewer tags parses quickly however deep they are.


class Page(NamedTuple):
    """`tags` are `html` entries in the record format. A `simplified` page lost tags to a limit, but no text."""

    text: str
    title: str | None = None
    url: str | None = None
    tags: Sequence[dict[str, Any]] = ()
    simplified: bool = False


def extract(html: str) -> Page:
    """Lay a page out much as a browser does: spaces collapse, and blocks start new lines.

    >>> page = extract("<p>The ferry left <b>Oban</b>.<p>It rained.")
    >>> page.text, [(tag["value"], tag["char_start_idx"], tag["char_end_idx"]) for tag in page.tags]
    ('The ferry left Oban.\\nIt rained.', [('body', 0, 31), ('p', 0, 20), ('b', 15, 19), ('p', 21, 31)])
    """
    shallow = _flattened(html) if html.count("<") > _TAGS_WORTH_CHECKING else html
    tree = LexborHTMLParser(shallow.lstrip("\ufeff"))
    # An icon's <title> is its tooltip, not the page's.
    titles = (node for node in tree.css("title") if node.parent is None or node.parent.tag != "svg")
    title = next((_SPACE_RUN.sub(" ", node.text()).strip() for node in titles), None)
    canonical = tree.head.css_first('link[rel="canonical"]') if tree.head else None
    url = (canonical.attributes.get("href") or "") if canonical else ""
    layout = _Layout()
    if tree.body is not None:
        layout.walk(tree.body)
    simplified = len(shallow) != len(html) or len(layout.tags) >= MAX_TAGS
    return Page("".join(layout.parts), title or None, url if "://" in url else None, layout.tags, simplified)


def _flattened(html: str) -> str:
    """Remove tags nested deeper than browsers allow. Parsing is quadratic in depth: 40,000 levels take seconds."""
    opened: Counter[str] = Counter()
    removed: Counter[str] = Counter()
    depth = 0
    open_item = None

    def replace(tag: re.Match[str]) -> str:
        nonlocal depth, open_item
        whole = tag[0]
        is_end_tag = tag[1] == "/"
        name = tag[2].lower()
        # Only in SVG and MathML does `/>` close a tag.
        if name in _FLAT or (whole.endswith("/>") and (opened["svg"] or opened["math"] or name == "svg")):
            return whole
        if name in ("ul", "ol", "dl") or (is_end_tag and name in _LISTS):
            open_item = None
        elif name in _LISTS:
            # An item closes an open item of its own kind of list, but nests in one of the other kind.
            closes = open_item in (None, _LISTS[name])
            open_item = _LISTS[name]
            if closes:
                return whole
        too_deep = depth >= MAX_DEPTH or (name in _FORMATTING and opened[name] >= _MAX_UNCLOSED)
        if is_end_tag and removed[name]:
            removed[name] -= 1
        elif not is_end_tag and too_deep and (name not in _DROPPED or opened[name]):
            removed[name] += 1
        else:
            if not is_end_tag:
                opened[name] += 1
                depth += 1
            elif opened[name]:
                opened[name] -= 1
                depth -= 1
            return whole
        return "\n" if name in _BLOCKS else ""

    return _TAG.sub(replace, html)


class _Layout:
    """Collects text and tags in document order.

    A span starts at its first character and ends after its last, so the space or newline between two runs of text
    lies outside both. An opening tag therefore waits for its offset until text comes, or an enclosing tag closes.
    """

    def __init__(self) -> None:
        self.parts: list[str] = []
        self.tags: list[dict[str, Any]] = []
        self._length = 0
        self._gap = ""  # The whitespace to write before the next text, if any text follows.
        # Each tag that waits, with the names of the fields that will take its offset and its order.
        self._waiting: list[tuple[dict[str, Any], str, str]] = []
        self._order = 0  # How many starts and ends of tags have been placed at the current offset.
        self._verbatim_depth = 0

    def walk(self, body: LexborNode) -> None:
        # A loop, since recursion would end at Python's limit.
        stack: list[tuple[LexborNode, str, dict[str, Any] | None]] = [(body, "body", self._open(body, "body"))]
        node = body.first_child
        while stack:
            if node is None:
                node, name, tag = stack.pop()
                self._close(name, tag)
            else:
                name = node.tag or "-"  # The parser's names for text and comments begin with a dash.
                if name == "-text":
                    self._write(node.text_content or "")
                elif name[0].isalpha() and name not in _DROPPED:
                    stack.append((node, name, self._open(node, name)))
                    node = node.first_child
                    continue
            node = node.next
        self._place_waiting()

    def _open(self, node: LexborNode, name: str) -> dict[str, Any] | None:
        if name in _SEPARATORS:
            self._separate(name)
            if name in _VERBATIM:
                self._verbatim_depth += 1
        if len(self.tags) >= MAX_TAGS:
            return None
        attributes = node.attributes
        tag = {
            "key": "html",
            "type": "local",
            "char_start_idx": None,
            "relative_start_pos": None,
            "char_end_idx": None,
            "relative_end_pos": None,
            "value": name,
            "html_attrs": {"attrs": list(attributes), "values": [value or "" for value in attributes.values()]},
        }
        self.tags.append(tag)
        self._waiting.append((tag, "char_start_idx", "relative_start_pos"))
        return tag

    def _close(self, name: str, tag: dict[str, Any] | None) -> None:
        if name in _SEPARATORS and name != "br":
            self._separate(name)
            if name in _VERBATIM:
                self._verbatim_depth -= 1
        if tag is not None:
            self._waiting.append((tag, "char_end_idx", "relative_end_pos"))
            if tag["char_start_idx"] is not None:
                self._place_waiting()

    def _separate(self, name: str) -> None:
        if name == "br":
            self._gap = "\n\n" if "\n" in self._gap else "\n"
        elif "\n" not in self._gap:
            self._gap = " " if name in _CELLS else "\n"

    def _write(self, text: str) -> None:
        if self._verbatim_depth:
            words = text.rstrip("\n")
            after = text[len(words) :]
            if not words:
                self._gap += after
                return
        else:
            words = text.strip(_SPACES)
            if text and text[0] in _SPACES:
                self._gap = self._gap or " "
            if not words:
                return
            after = " " if text[-1] in _SPACES else ""
            words = " ".join(words.split()) if words.isascii() else _SPACE_RUN.sub(" ", words)
            if not words:
                return
        if self._gap and self._length:
            self.parts.append(self._gap)
            self._length += len(self._gap)
            self._order = 0
        if self._waiting:
            self._place_waiting()
        self.parts.append(words)
        self._length += len(words)
        self._gap = after
        self._order = 0

    def _place_waiting(self) -> None:
        for tag, offset_field, order_field in self._waiting:
            tag[offset_field] = self._length
            tag[order_field] = self._order
            self._order += 1
        self._waiting.clear()
