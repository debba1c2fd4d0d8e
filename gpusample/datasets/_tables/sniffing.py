"""How a text file is laid out, as DuckDB's sniffer finds it, or an error where that is doubtful.

The sniffer sees the first lines, less comments and empty rows: its own comments may begin anywhere
in a line, and would end the id `C#`. Where rows differ in length it does not fail, but skips those
above a longer one or makes each line one cell. Both are refused here.
"""

import codecs
import contextlib
import gzip
import io
import itertools
import re
import statistics
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from gpusample.datasets._sink import Bar
from gpusample.datasets._tables.database import Database, literal

_GZIP = b"\x1f\x8b"
_HEAD_BYTES, _HEAD_LINES = 2**20, 2048
_LONGEST_LINE = 2_000_000  # bytes, which is DuckDB's default
COMMENT = r"[#%]+( |$)"  # at the start of a line. `#python` is an id.
EMPTY = r'[\s,;|"]*$'
_REMARK = re.compile(f'{COMMENT}|{EMPTY}|"?sep=."?$')
_PADDED = re.compile(r'("[^"]*"|[^,;\t|]*)([,;\t|])\2*')  # a title, as a spreadsheet saves it


@dataclass(frozen=True)
class Layout:
    """What the sniffer found."""

    separator: str
    escape: str
    has_header: bool  # it says so of any table that is all text
    types: list[str]
    first_row: list[str]
    above: list[str]  # the lines above that row
    titles: list[str]  # those of them that are neither comments nor empty

    def options(self, skip: int) -> str:
        """For `read_csv`. Every cell stays text, and no partition can have a column's name."""
        types = ", ".join(f"'={at}': 'VARCHAR'" for at in range(len(self.types)))
        return (
            f"auto_detect = false, columns = {{{types}}}, delim = {literal(self.separator)}, "
            f"quote = '\"', escape = {literal(self.escape)}, comment = '', skip = {skip}"
        )


def sniff(db: Database, file: Path, least_width: int) -> Layout:
    """Spaces separate cells if nothing else does, and they give `least_width` or some numbers."""
    head = _head(file)
    if not (filled := _without_remarks(head)):
        raise ValueError("it has no rows")
    rows = list(itertools.dropwhile(lambda row: _PADDED.fullmatch(row[1]), filled)) or filled

    with db.text_file("".join(f"{line}\n" for _, line in rows)) as sample:

        def layout(delimiter: str = "") -> Layout:
            ((separator, escape, skip, has_header, types),) = db.rows(
                "SELECT Delimiter, Escape, SkipRows, HasHeader, [c.type FOR c IN Columns] "
                f"FROM sniff_csv(?, quote = '\"', comment = '', {delimiter}"
                "auto_type_candidates = ['BOOLEAN', 'DOUBLE', 'DATE', 'TIMESTAMP', 'VARCHAR'])",
                sample,
            )
            escape = escape if escape == "\\" else '"'
            above = head[: rows[skip][0]]
            titles = [line for at, line in filled if at < len(above)]
            found = Layout(separator, escape, has_header, types, [], above, titles)
            found.first_row.extend(first_row(db, sample, found.options(skip)))
            return found

        found = layout()
        if len(found.types) == 1:
            _check_even(rows, ",;\t|")
            if least_width > 1:
                _check_even(rows, " ")
            spaced = layout("delim = ' ', ")
            if least_width > 1 or ("DOUBLE" in spaced.types[1:] and spaced.above == found.above):
                found = spaced
    _check(found, [line for at, line in rows if at >= len(found.above)])
    return found


def first_row(db: Database, link: str, options: str) -> list[str]:
    """The first that can be read."""
    source = f"read_csv(?, {options}, header = false, hive_partitioning = false, ignore_errors = 1)"
    found = db.rows(f"SELECT * FROM {source} LIMIT 1", link)
    return [(cell or "").strip() for row in found for cell in row]


def check_same_lines_above(file: Path, layout: Layout) -> None:
    """Refuses a further part that has rows where the first has lines that are skipped."""
    for line in _head(file)[: len(layout.above)] if layout.above else ():
        if line not in layout.above and not (_REMARK.match(line) or line[0] in "#%"):
            raise ValueError(
                f"{file} has {line[:80]!r} where the first part has {len(layout.above)} lines "
                "above its rows; remove those, or give every part as many"
            )


def _check_even(rows: list[tuple[int, str]], separators: str) -> None:
    """Names the line that keeps one of `separators` from cutting all rows alike."""
    for separator in separators:
        counts = [_unquoted(line).rstrip(" ").count(separator) for _, line in rows]
        if not (usual := statistics.median_high(counts)):
            continue
        start = counts.index(usual)
        for (at, line), count in zip(rows[start:], counts[start:], strict=True):
            if count != usual or line.count('"') % 2:
                cause = f"most rows have {usual + 1} cells, with one {separator!r} between them"
                cause = "a quote is out of place" if line.count('"') % 2 else cause
                raise ValueError(f"line {at + 1} is {line[:80]!r}, but {cause}; mend or remove it")
        if separator != " " or max(counts) > usual:
            at, line = rows[0]
            raise ValueError(f"line {at + 1} is {line[:80]!r}, which does not fit the rows below")


def _check(found: Layout, lines: list[str]) -> None:
    """Refuses a second way to cut the rows, and skipped lines that may be rows."""
    bare, separator = [_unquoted(line) for line in lines], found.separator
    others = {";": ";", "\t": "\t"} if separator == "," else {}
    others[" "] = r"^[0-9]+ [0-9]+( .*)?[,;\t]"
    for other, pattern in others.items():
        if all(re.search(pattern, line) for line in bare):
            raise ValueError(
                f"both {other!r} and {separator!r} may separate the cells of {lines[0][:80]!r}; "
                "add a header row, or put the cells in quotes"
            )
    for line in lines if separator == " " else ():
        if re.search("^ |  +[^ ]", _unquoted(line)):
            raise ValueError(f"{line[:80]!r} is padded with spaces; put just one between cells")
    for line in found.titles if found.above and found.above[-1].strip(",;|\t ") else ():
        if separator in _unquoted(line).rstrip(separator) and separator != " ":
            raise ValueError(
                f"line {found.above.index(line) + 1} is {line[:80]!r}, and line "
                f"{len(found.above) + 1} has {len(found.types)} cells; remove it if it is a title, "
                "or give all rows as many cells"
            )


def _unquoted(line: str) -> str:
    return re.sub(r'"[^"]*"', '""', line)


def _without_remarks(head: list[str]) -> list[tuple[int, str]]:
    """The other lines, with their places. Above rows of numbers, `#` needs no space after it."""
    remark = _REMARK.match
    rows = itertools.dropwhile(lambda row: remark(row[1]), enumerate(head))
    kept = [(at, line) for at, line in rows if not remark(line) or line.count('"') % 2]
    rest = list(itertools.dropwhile(lambda row: row[1][0] in "#%", kept))
    return rest if rest and all(line[0].isdecimal() for _, line in rest) else kept


def is_gzipped(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(_GZIP)) == _GZIP


@contextlib.contextmanager
def _opened(file: Path) -> Iterator[io.BufferedIOBase]:
    try:
        with gzip.open(file) if is_gzipped(file) else file.open("rb") as stream:
            yield stream
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"it is cut short or damaged ({error}); copy it again") from None


def head_bytes(file: Path, count: int) -> bytes:
    with _opened(file) as stream:
        return stream.read(count)


def check_line_lengths(file: Path, part: str, bar: Bar) -> None:
    """Refuses a line over DuckDB's limit. DuckDB itself drops one that outgrows its buffer.

    `part` follows the line's number in the message.
    """
    start = done = 0  # where the line begins that is open, and how far the file has been read
    with _opened(file) as stream:
        # No block goes beyond that line's limit, so the lines that end in it are short enough.
        while block := stream.read(start + _LONGEST_LINE + 1 - done):
            if (last := max(block.rfind(b"\n"), block.rfind(b"\r"))) >= 0:
                start = done + last + 1
            done += len(block)
            bar.update(len(block))
        if done - start <= _LONGEST_LINE:
            return
        stream.seek(0)
        feeds = returns = 0
        while block := stream.read(min(_LONGEST_LINE, start - stream.tell())):
            feeds, returns = feeds + block.count(b"\n"), returns + block.count(b"\r")
        text = stream.read(80).decode(errors="replace")
    raise ValueError(
        f"line {max(feeds, returns) + 1:,}{part} is {text!r}: Maximum line size of "
        f"{_LONGEST_LINE} bytes exceeded. Mend or remove the line, or save the table as Parquet."
    )


def _head(file: Path) -> list[str]:
    """The first lines, up to the end of a row."""
    head = head_bytes(file, _HEAD_BYTES)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head)
    except UnicodeDecodeError as error:
        line = head.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line:,} is not text in UTF-8; save the table as CSV in UTF-8, or as Parquet"
        ) from None
    lines = re.split(r"\r\n|\r|\n", text, maxsplit=_HEAD_LINES)
    if len(head) < _HEAD_BYTES and len(lines) <= _HEAD_LINES:
        return lines
    quotes = itertools.accumulate(line.count('"') - line.count('\\"') for line in lines[:-1])
    ends = [at + 1 for at, count in enumerate(quotes) if count % 2 == 0]
    return lines[: max(ends, default=1)]
