"""CSV and TSV. DuckDB finds the dialect and parses, and every cell stays text.

Its sniffer is not trusted with what loses rows or alters ids: it would skip data above a ragged
row, end the id `C#` at a comment, and take the first of a list of named edges for a header.
"""

import codecs
import csv
import gzip
import re
import zlib
from collections.abc import Callable
from pathlib import Path

from gpusample.datasets._tables.database import Database, literal
from gpusample.datasets._tables.table import SAMPLE_ROWS, Column, Table, counted
from gpusample.datasets._tables.values import looks_typed

GZIP = b"\x1f\x8b"
_HEAD_BYTES, _HEAD_LINES = 2**20, 200
_COMMENT = r"[#%]( |#+( |$)|$)"  # at the start of a line. `#python` is an id.
_ID_NAME = re.compile(
    r"#?(source|target|src|dst|dest|destination|from|to|head|tail|node|id|key|name|user|item)"
    r"([ _.:]?(node|id|name))*|\w+[ _.]id",
    re.IGNORECASE,
)
_MOST_REJECTS = 100_000  # lines of spaces and comments among the rows


class TextTable(Table):
    """One or more text files. Its first row counts as the header until `settle_header`."""

    def __init__(self, db: Database, name: str, files: list[Path], links: list[str], hive: bool):
        lines = _head(files[0])
        self._links, self._files, self._rejects = links, files, db.new_name()
        comments = next((at for at, line in enumerate(lines) if not _is_remark(line)), None)
        if comments is None:
            raise ValueError("it has no rows")
        self.separator = _sniff(db, links[0], comments, f"sample_size = {SAMPLE_ROWS}")[0]
        cells = [next(csv.reader([line], delimiter=self.separator), []) for line in lines]
        start = _start(lines, cells)
        _, escape, sniffed = _sniff(db, links[0], start, f"delim = {literal(self.separator)}")
        self._width = sniffed
        self._check_separator(lines, start)
        types = ", ".join(f"c{at}: 'VARCHAR'" for at in range(sniffed))
        self._options = (
            f"auto_detect = false, columns = {{{types}}}, delim = {literal(self.separator)}, "
            f"quote = '\"', escape = {literal(escape if len(escape) == 1 else chr(34))}, "
            f"comment = '', skip = {start}, store_rejects = true, "
            f"rejects_table = '{self._rejects}', rejects_scan = '{self._rejects}_scans', "
            f"rejects_limit = {_MOST_REJECTS}, hive_types_autocast = false"
        )
        self._hive, self._skipped = hive, [line for line in lines[:start] if line.strip(",; \t")]
        super().__init__(db, name, "", [])
        if len(cells[start]) != sniffed and '"' not in lines[start]:
            raise ValueError(
                f"line {start + 1} has {counted(len(cells[start]), 'cell')}, and most rows have "
                f"{sniffed}: {lines[start][:80]!r}"
            )
        self._first = self._first_row(links[0])
        self._read_as(header=True)
        if self._skipped:
            count = counted(len(self._skipped), "line")
            self.notes.append(f"Skipped {count} above the table, from {self._skipped[0][:60]!r}.")

    def _check_separator(self, lines: list[str], start: int) -> None:
        bare = [re.sub(r'"[^"]*"', "", line) for line in lines[start:] if line.strip()]
        if self._width == 1 and re.search("[,;\t]", bare[0]):
            odd = [at + 1 for at, line in enumerate(lines) if line.count('"') % 2]
            raise ValueError(
                f"its lines cannot be cut into cells: a quote is out of place"
                f"{f', perhaps in line {odd[0]}' if odd else ''}, or the rows differ in length"
            )
        for other in ";\t" if self.separator == "," else "":
            if all(other in line for line in bare):
                raise ValueError(
                    f"both {other!r} and ',' may separate the cells of {lines[start][:80]!r}; "
                    "add a header row, or put the cells in quotes"
                )

    def _first_row(self, link: str) -> list[str]:
        source = f"read_csv({literal(link)}, {self._options}, header = false)"
        found = self.db.rows(f"SELECT * FROM {source} LIMIT 1")
        return [(cell or "").strip() for row in found for cell in row[: self._width]]

    def _read_as(self, header: bool) -> None:
        links = ", ".join(map(literal, self._links))
        options = f"{self._options}, header = {header}, hive_partitioning = {self._hive}"
        source = f"read_csv([{links}], {options})"
        names = self._first if header else self._names_in_comment()
        names = names + [name for name, _ in self.db.columns(source)[self._width :]]
        self.columns = [Column(at, name, "VARCHAR") for at, name in enumerate(names)]
        # `nullstr` could do this, but not where a backslash escapes quotes, as Spark's does.
        cells = "nullif(COLUMNS(*), '\\N') AS '\\0'"
        self.source = (
            f"(SELECT {cells} FROM {source} WHERE NOT coalesce("
            f"(c0 ^@ '#' OR c0 ^@ '%') AND regexp_matches(c0, '^[#%]+ '), false))"
        )
        vars(self).pop("sample", None)

    def _names_in_comment(self) -> list[str]:
        """As in SNAP's `# FromNodeId  ToNodeId`."""
        last = self._skipped[-1] if self._skipped else ""
        names = [name.strip() for name in last.lstrip("#% ").split(self.separator)]
        return (
            names if re.match(_COMMENT, last) and len(names) == self._width else [""] * self._width
        )

    def named(self, name: str) -> list[Column]:
        found = super().named(name)
        if not found and name in self._names_in_comment():
            self._read_as(header=False)
            self._first = []
            return super().named(name)
        return found

    def settle_header(self, ids: list[Column], named: bool, is_id: Callable[[], bool]) -> None:
        """Decides whether the first row is a header.

        Args:
            ids: The columns of ids.
            named: Whether the user has chosen a column by its name.
            is_id: Whether one of their first cells is an id in other rows, of any table. It is
                asked last, since it reads them all.
        """
        if not self._first:
            return
        with self.db.naming(self.name):
            header = named or all(_ID_NAME.fullmatch(column.name) for column in ids)
            verdict = header or self._is_header(ids)
        if verdict is None and not is_id():
            verdict = True
            self.notes.append("The first row is taken as a header, since no other row has its ids.")
        if not verdict:
            self._read_as(header=False)
            self.notes.append("The first row is data, and not a header.")
            return
        for file, link in zip(self._files[1:], self._links[1:], strict=True):
            if (row := self._first_row(link)) != self._first:
                raise ValueError(f"{file} begins with {row}, and not with the header {self._first}")
        if self._width > 1:  # files that were joined end to end repeat it
            cells = (f"c{at} = {literal(name)}" for at, name in enumerate(self._first[:3]) if name)
            repeat = " AND ".join(cells) or "false"
            self.source = f"(SELECT * FROM {self.source} WHERE NOT coalesce({repeat}, false))"

    def _is_header(self, ids: list[Column]) -> bool | None:
        """What the first rows tell, if anything."""
        sample, columns = self.sample, self.columns[: self._width]
        if any(own.name in sample[other] for own in ids for other in ids):
            return False
        for column in columns:
            below = sample[column]
            if (
                column.name
                and not looks_typed(column.name)
                and below
                and all(map(looks_typed, below))
            ):
                return True
        if not columns[0].name and sample[columns[0]][:2] == ["0", "1"]:
            return True  # above pandas' index
        rest = [int(c.name) if c.name.isdecimal() else -9 for c in columns if c not in ids]
        if len(rest) > 1 and rest == list(range(rest[0], rest[0] + len(rest))):
            return None  # numbered columns, or years
        return False if any(looks_typed(c.name) or c.name in sample[c] for c in columns) else None

    def listing(self) -> str:
        if self._width > 1:
            return super().listing()
        return (
            f"its first row is one cell, {self.columns[0].name[:80]!r}: separate cells by commas, "
            "tabs, semicolons or |"
        )

    def key(self, column: Column) -> str:
        cell = column.sql  # few have a space, and trimming all would take longer than parsing
        return f"if(contains({cell}, ' '), nullif(trim({cell}), ''), {cell})"

    def check_lines(self) -> None:
        found = self.db.rows(
            f"SELECT line, csv_line, error_message, file_path FROM {self._rejects} "
            f"JOIN {self._rejects}_scans USING (scan_id, file_id) "
            "WHERE NOT regexp_matches(csv_line, '^\\s*([#%]|[\\s,;|]*$)') ORDER BY ALL LIMIT 1"
        )
        for line, text, cause, link in found:
            part = f" of {link}" if len(self._links) > 1 else ""
            mend = "Save the file as UTF-8" if "unicode" in cause else "Mend or remove the line"
            cause = cause.strip().partition("\n")[0].rstrip(".")
            raise ValueError(f"line {line:,}{part} is {text.strip()[:80]!r}: {cause}. {mend}.")
        query = f"SELECT scan_id FROM {self._rejects} GROUP BY ALL HAVING count(*) >= ?"
        if self.db.rows(query, _MOST_REJECTS):
            raise ValueError(
                f"it has {_MOST_REJECTS:,} or more comments among its rows; remove them"
            )


def _sniff(db: Database, link: str, skip: int, option: str) -> tuple[str, str, int]:
    """The separator, the escape for quotes and the number of columns, whatever a few rows say."""
    ((separator, escape, width),) = db.rows(
        f"SELECT Delimiter, Escape, len(Columns) FROM sniff_csv(?, skip = {skip}, quote = '\"', "
        f"comment = '', header = false, all_varchar = true, ignore_errors = true, {option})",
        link,
    )
    return separator, escape, width


def is_gzipped(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(len(GZIP)) == GZIP


def head_bytes(file: Path, count: int) -> bytes:
    try:
        with (gzip.open if is_gzipped(file) else open)(file, "rb") as stream:
            return stream.read(count)
    except (EOFError, gzip.BadGzipFile, zlib.error) as error:
        raise ValueError(f"it is cut short or damaged ({error}); copy it again") from None


def _head(file: Path) -> list[str]:
    """The first lines."""
    head = head_bytes(file, _HEAD_BYTES)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head)
    except UnicodeDecodeError as error:
        line = head.count(b"\n", 0, error.start) + 1
        raise ValueError(
            f"line {line:,} is not text in UTF-8; save the table as CSV in UTF-8, or as Parquet"
        ) from None
    if len(set(re.findall(r"\r\n|\r(?=.)|\n", re.sub(r'"[^"]*("|\Z)', "", text)))) > 1:
        raise ValueError("it has two kinds of line end, such as CRLF and LF; save it with one")
    return re.split(r"\r\n|\r|\n", text, maxsplit=_HEAD_LINES)[:_HEAD_LINES]


def _is_remark(line: str) -> bool:
    return not line.strip() or bool(re.match(f"{_COMMENT}|sep=.$", line))


def _start(lines: list[str], cells: list[list[str]]) -> int:
    """The table's first line: below comments and a title, or a few short rows and an empty one."""
    filled = [
        0 if _is_remark(line) else sum(bool(cell.strip()) for cell in row)
        for line, row in zip(lines, cells, strict=True)
    ]
    start, most = 0, max(filled)
    if not most:
        raise ValueError("it has no rows")
    for at, count in enumerate(filled):
        if count >= min(most, 3):
            break
        titled = count == 1 and any(
            row and _ID_NAME.fullmatch(row[0]) for row in cells[at + 1 :][:1]
        )
        if not count or len(cells[at]) == 1 or (titled and filled[at + 1] == most > 2):
            start = at + 1
    return start
