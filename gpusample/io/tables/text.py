"""Opens CSV and TSV as tables in which every cell stays text, and no line is silently lost.

The sniffer sees the first lines, less comments and empty rows: its own comments may begin anywhere
in a line, and would end the id `C#`. Where rows differ in length it does not fail, but skips those
above a longer one or makes each line one cell. Both are refused here.
"""

import codecs
import itertools
import re
import statistics
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path

from gpusample.io.arrays import Bar
from gpusample.io.tables.database import MISSING, Column, Database, OpenTable, counted, literal
from gpusample.io.tables.formats import head_bytes, opened
from gpusample.io.tables.values import looks_typed

_HEAD_BYTES, _HEAD_LINES = 2**20, 2048
_LONGEST_LINE = 2_000_000  # bytes, which is DuckDB's default
_COMMENT = r"[#%]+( |$)"  # at the start of a line. `#python` is an id.
_EMPTY = r'[\s,;|"]*$'
_REMARK = re.compile(f'{_COMMENT}|{_EMPTY}|"?sep=."?$')
_PADDED = re.compile(r'("[^"]*"|[^,;\t|]*)([,;\t|])\2*')  # a title, as a spreadsheet saves it
_ID_NAME = re.compile(
    r"#?(source|target|src|dst|dest|destination|from|to|head|tail|node|id|key|name|user|item)"
    r"([ _.:]?(node|id|name))*|\w+[ _.]id",
    re.IGNORECASE,
)
_ENCODING_HINT = "Save it in UTF-8, or give its encoding, such as cp1252 or utf-16"
_NUMBERS = re.compile(r"[-+.eE0-9 ]+")
_LINE_END = "[\r\n]"
_OPEN_QUOTE = "a quote in this comment takes in the lines below it"
_MOST_REJECTS = 100_000  # lines of spaces and comments among the rows


@dataclass(frozen=True)
class _TextLayout:
    """The layout of a text table, as DuckDB's sniffer found it."""

    separator: str
    escape: str
    has_header: bool  # the sniffer says True of any table that is all text
    types: list[str]
    first_row: list[str]
    above: list[str]  # the lines above that row
    titles: list[str]  # the lines above that are neither comments nor empty

    def options(self, skip: int) -> str:
        """Return `read_csv` options that keep cells as text, under names no partition can have."""
        types = ", ".join(f"'={at}': 'VARCHAR'" for at in range(len(self.types)))
        return (
            f"auto_detect = false, columns = {{{types}}}, delim = {literal(self.separator)}, "
            f"quote = '\"', escape = {literal(self.escape)}, comment = '', skip = {skip}"
        )


class TextTable(OpenTable):
    """A table in one or more text files, which has at least `least` columns.

    Where `header` is None, the first row is the header until `detect_header` runs.
    """

    def __init__(
        self,
        db: Database,
        name: str,
        files: list[Path],
        links: list[str],
        hive: bool,
        least: int,
        delimiter: str | None,
        header: bool | None,
    ) -> None:
        super().__init__(db, name, "", [])
        with db.sink.bar(f"Checking the lines of {name}", None, "B") as bar:
            for file in files:
                _check_line_lengths(file, f" of {file}" if len(files) > 1 else "", bar)
        self._layout = layout = _sniff(db, files[0], least, delimiter)
        self._files, self._links, self._hive, self._rejects = files, links, hive, db.new_name()
        self._options, self.separator = layout.options(len(layout.above)), layout.separator
        self._first = _first_row(db, links[0], self._options)
        if self._first != layout.first_row and "\n" not in "".join(layout.first_row):
            raise ValueError(
                f"line {len(layout.above) + 1} cannot be read as a row; a quote above it may be "
                "out of place, or the file may have two kinds of line end, such as CRLF and LF"
            )
        mark = "^[#%]+$" if self.separator == " " else "^[#%]+ "
        self.is_comment = f"if(c0 < '&', regexp_matches(c0, '{mark}'), false)"
        self._read_as(header=True)
        if header is not None:
            if header:
                self._keep_header()
            else:
                self._read_as(header=False)
            self._first = []
        if skipped := [line for line in layout.above if not re.match(_EMPTY, line)]:
            count = counted(len(skipped), "line")
            self.notes.append(f"Skipped {count} above the table, from {skipped[0][:60]!r}.")

    def _read_as(self, header: bool) -> None:
        if not header:  # a header would show where each file's rows begin
            for file in self._files[1:]:
                _check_same_lines_above(file, self._layout)
        self.source = (
            f"read_csv([{', '.join(map(literal, self._links))}], {self._options}, "
            f"header = {header}, hive_partitioning = {self._hive}, hive_types_autocast = false, "
            f"store_rejects = true, rejects_table = '{self._rejects}', "
            f"rejects_scan = '{self._rejects}_scans', rejects_limit = {_MOST_REJECTS})"
        )
        names = self._first if header else self._names_in_comment()
        if self._hive:
            names = names + [name for name, _ in self.db.columns(self.source)[len(names) :]]
        self.columns = [Column(at, name, "VARCHAR") for at, name in enumerate(names)]
        for cached in "sample", "_by_name", "has_names":
            vars(self).pop(cached, None)
        self.kinds.clear()

    def _names_in_comment(self) -> list[str]:
        """Return the column names in the last comment, as in SNAP's `# FromNodeId  ToNodeId`.

        The names are empty if there is no such comment.
        """
        last, width = "".join(self._layout.above[-1:]), len(self._layout.types)
        names = [name.strip() for name in last.strip("#% ").split(self.separator)]
        fits = (
            last.startswith(("#", "%")) and len(names) == width and not any(map(looks_typed, names))
        )
        return names if fits else [""] * width

    def named(self, name: str) -> list[Column]:
        found = super().named(name)
        if not found and self._first and name in self._names_in_comment():
            with self.db.naming(self.name):
                self._read_as(header=False)
            self._first = []
            return super().named(name)
        return found

    def detect_header(self, ids: list[Column], named: bool, is_id: Callable[[], bool]) -> None:
        """Decide whether the first row is a header.

        Args:
            ids: The columns of ids.
            named: Whether a column was chosen or found by its name.
            is_id: Whether one of their first cells is an id in other rows, of any table. It is
                asked last, since it reads them all.
        """
        if not self._first:
            return
        usual = named or all(_ID_NAME.fullmatch(column.name) for column in ids)
        with self.db.naming(self.name):
            verdict = usual or self._is_header(ids)
        if verdict is None and not is_id():
            verdict = True
            self.notes.append(
                "The first row is taken as a header, since no other row has its ids. If it is "
                "data, say so with header."
            )
        with self.db.naming(self.name):
            if not usual:
                self._check_no_later_header(ids)
            if verdict:
                self._keep_header()
            else:
                self._drop_header()

    def _is_header(self, ids: list[Column]) -> bool | None:
        """Return whether the cells show the first row to be a header, or None if it is unclear.

        The sniffer's verdict counts only where words above numbers or dates support it.
        """
        sample, columns = self.sample, self.columns[: len(self._first)]
        if any(column.name in sample[other] for column in ids for other in ids):
            return False
        typed = [c.name for c in columns if self._layout.types[c.position] != "VARCHAR"]
        if self._layout.has_header and any(
            name.lower() not in MISSING and not looks_typed(name) for name in typed
        ):
            return True
        if not columns[0].name and sample[columns[0]][:2] == ["0", "1"]:
            return True  # above pandas' index
        rest = [int(c.name) if c.name.isdecimal() else -9 for c in columns if c not in ids]
        if len(rest) > 1 and rest == list(range(rest[0], rest[0] + len(rest))):
            return None  # numbered columns, or years
        return False if any(looks_typed(c.name) or c.name in sample[c] for c in columns) else None

    def _check_no_later_header(self, ids: list[Column]) -> None:
        tests = (f"regexp_full_match({c.text}, {literal(_ID_NAME.pattern)}, 'i')" for c in ids)
        others = f"NOT ({' AND '.join(f'{c.sql} = {literal(c.name)}' for c in ids)})"
        query = f"SELECT {ids[0].text} FROM (FROM {self.rows} LIMIT 5) WHERE {' AND '.join(tests)}"
        found = self.db.rows(f"{query} AND {others}")
        if len(found) == 1:
            raise ValueError(
                f"the row of {found[0][0]!r} looks like a header, but is not the first; remove the "
                "lines above it, or if it is data, add a header such as source,target"
            )

    def _drop_header(self) -> None:
        separator = re.escape(self.separator)
        titles, row_like = self._layout.titles, f"^[0-9]+{separator}|{separator}$"
        if len(titles) > 1 or any(re.search(row_like, title) for title in titles):
            raise ValueError(
                f"it has no header, so {titles[0][:80]!r} may be a title or a row; add a header, "
                "or give header as false if it is a title"
            )
        self._read_as(header=False)
        self.notes.append("The first row is data, and not a header.")

    def _keep_header(self) -> None:
        for file, link in zip(self._files[1:], self._links[1:], strict=True):
            row = _first_row(self.db, link, self._options)
            if row != self._first:
                raise ValueError(f"{file} begins with {row}, and not with the header {self._first}")
        if len(self._first) > 1:  # files that were joined end to end repeat it
            cells = (f"c{at} = {literal(name)}" for at, name in enumerate(self._first[:3]) if name)
            repeat = " AND ".join(cells) or "false"
            self.source = f"(SELECT * FROM {self.rows} WHERE NOT coalesce({repeat}, false))"

    def listing(self) -> str:
        if len(self.columns) > 1:
            return super().listing()
        return (
            f"its first row is one cell, {self._layout.first_row[0][:80]!r}: separate "
            "cells by commas, tabs, semicolons, | or spaces, or give the delimiter"
        )

    def key(self, column: Column) -> str:
        cell = column.sql  # few have a space, and trimming all would take longer than parsing
        text = (
            f"CASE WHEN {cell} = '\\N' OR {self.is_comment} THEN NULL "
            f"WHEN contains({cell}, ' ') THEN nullif({column.text}, '') ELSE {cell} END"
        )
        return self._without_point(column, text)

    def check_comments(self) -> None:
        cells = f"concat_ws({literal(self.separator)}, {', '.join(c.sql for c in self.columns)})"
        has_lines = f"regexp_matches({cells}, {literal(_LINE_END)})"
        if text := self.first(cells, f"{self.is_comment} AND {has_lines}"):
            raise ValueError(f"it has {str(text)[:80]!r}: {_OPEN_QUOTE}. Fix or remove the line.")

    def check_lines(self) -> None:
        """Raise if a line failed to parse, unless it is a comment or an empty row of one line."""
        marks = "".join(f"\\x{{{ord(mark):x}}}" for mark in self.separator)
        word = f"[#%][^{marks}]*$"
        found = self.db.rows(
            f"SELECT line, csv_line, error_message, file_path FROM {self._rejects} "
            f"JOIN {self._rejects}_scans USING (scan_id, file_id) "
            "WHERE error_type = 'LINE SIZE OVER MAXIMUM' "
            "OR (error_type = 'UNQUOTED VALUE' AND NOT contains(csv_line, '\"')) "
            "OR NOT regexp_matches(trim(csv_line, $1), $2) "
            "OR regexp_matches(trim(csv_line, $1), $3) ORDER BY ALL LIMIT 1",
            " \r\n",
            f"^({_COMMENT}|{word}|{_EMPTY})",
            _LINE_END,
        )
        if found:
            ((line, text, cause, link),) = found
            which_file = f" of {link}" if len(self._links) > 1 else ""
            hint = _ENCODING_HINT if "unicode" in cause else "Fix or remove the line"
            cause = cause.strip().partition("\n")[0].rstrip(".")
            if re.match(_COMMENT, text.strip()) and re.search(_LINE_END, text.strip()):
                cause = _OPEN_QUOTE
            raise ValueError(
                f"line {line:,}{which_file} is {text.strip()[:80]!r}: {cause}. {hint}."
            )
        query = f"SELECT scan_id FROM {self._rejects} GROUP BY ALL HAVING count(*) >= ?"
        if self.db.rows(query, _MOST_REJECTS):
            raise ValueError(
                f"it has {_MOST_REJECTS:,} or more comments among its rows; remove them"
            )


def _sniff(db: Database, file: Path, least_width: int, given: str | None) -> _TextLayout:
    """Detect a text file's separator, its quoting and the lines above its first row.

    Spaces separate cells only if nothing else does, and if `least_width` is over 1 or they give a
    column of numbers. A separator that is `given` is not looked for.
    """
    head = _head(file)
    filled = _without_remarks(head)
    if not filled:
        raise ValueError("it has no rows")
    rows = list(itertools.dropwhile(lambda row: _PADDED.fullmatch(row[1]), filled)) or filled

    with db.text_file("".join(f"{line}\n" for _, line in rows)) as sample:

        def layout(delimiter: str = "") -> _TextLayout:
            ((separator, escape, skip, has_header, types),) = db.rows(
                "SELECT Delimiter, Escape, SkipRows, HasHeader, [c.type FOR c IN Columns] "
                f"FROM sniff_csv(?, quote = '\"', comment = '', {delimiter}"
                "auto_type_candidates = ['BOOLEAN', 'DOUBLE', 'DATE', 'TIMESTAMP', 'VARCHAR'])",
                sample,
            )
            escape = escape if escape == "\\" else '"'
            above = head[: rows[skip][0]]
            titles = [line for at, line in filled if at < len(above)]
            found = _TextLayout(separator, escape, has_header, types, [], above, titles)
            found.first_row.extend(_first_row(db, sample, found.options(skip)))
            return found

        given = given or ("::" if _has_double_colons([line for _, line in rows]) else None)
        found = layout(f"delim = {literal(given)}, " if given else "")
        if given and len(found.types) == 1:
            _check_even(rows, [given])
        elif len(found.types) == 1:
            _check_even(rows, ",;\t|")
            if least_width > 1:
                _check_even(rows, " ")
            spaced = layout("delim = ' ', ")
            if least_width > 1 or ("DOUBLE" in spaced.types[1:] and spaced.above == found.above):
                found = spaced
    lines = [line for at, line in rows if at >= len(found.above)]
    if not given:
        _check_one_separator(found.separator, lines)
    _check_titles(found, lines)
    return found


def _has_double_colons(lines: list[str]) -> bool:
    """Return whether rows are like MovieLens' `1::21::9`, and no usual separator splits them."""
    counts = [{line.count(separator) for line in lines} for separator in ",;\t"]
    return (
        all(re.match("[0-9]+::", line) for line in lines[1:])
        and "::" in lines[0]
        and all(len(found) > 1 or found == {0} for found in counts)
    )


def first_lines(file: Path) -> tuple[str, list[str]]:
    """Return a file's first line, and its leading lines that are neither comments nor empty."""
    head = _head(file)
    return head[0], [line for _, line in _without_remarks(head)]


def is_aligned(lines: list[str], by_blanks: bool) -> bool:
    """Return whether runs of blanks separate the cells, where DuckDB needs single spaces.

    Unless it is known that cells are separated `by_blanks`, only rows of numbers count.
    """
    if not (by_blanks or (lines[1:] and all(map(_NUMBERS.fullmatch, lines[1:])))):
        return False
    bare = [_unquoted(line).rstrip() for line in lines]
    is_even = by_blanks or len({len(line.split()) for line in bare}) == 1
    has_spaces = any(" " in line for line in bare)
    is_padded = any(re.search(r"^ |  |\t| $", _unquoted(line)) for line in lines)
    return is_even and has_spaces and is_padded


def _first_row(db: Database, link: str, options: str) -> list[str]:
    """Return the cells of a file's first row that can be parsed."""
    source = f"read_csv(?, {options}, header = false, hive_partitioning = false, ignore_errors = 1)"
    found = db.rows(f"SELECT * FROM {source} LIMIT 1", link)
    return [(cell or "").strip() for row in found for cell in row]


def _check_same_lines_above(file: Path, layout: _TextLayout) -> None:
    """Raise if a later file of a table has rows where the first file has lines to skip."""
    if not layout.above:
        return
    for line in _head(file)[: len(layout.above)]:
        if line not in layout.above and not (_REMARK.match(line) or line[0] in "#%"):
            raise ValueError(
                f"{file} has {line[:80]!r} where the first part has {len(layout.above)} lines "
                "above its rows; remove those, or give every part as many"
            )


def _check_even(rows: list[tuple[int, str]], separators: Iterable[str]) -> None:
    """Raise for a line that keeps one of `separators` from splitting all rows alike."""
    for separator in separators:
        counts = [_unquoted(line).rstrip(" ").count(separator) for _, line in rows]
        usual = statistics.median_high(counts)
        if not usual:
            continue
        start = counts.index(usual)
        for (at, line), count in zip(rows[start:], counts[start:], strict=True):
            if count != usual or line.count('"') % 2:
                cause = f"most rows have {usual + 1} cells, with one {separator!r} between them"
                cause = "a quote is out of place" if line.count('"') % 2 else cause
                raise ValueError(f"line {at + 1} is {line[:80]!r}, but {cause}; fix or remove it")
        if separator != " " or max(counts) > usual:
            at, line = rows[0]
            raise ValueError(f"line {at + 1} is {line[:80]!r}, which does not fit the rows below")


def _check_one_separator(separator: str, lines: list[str]) -> None:
    """Raise if another separator fits the lines too."""
    bare = [_unquoted(line) for line in lines]
    others = {";": ";", "\t": "\t"} if separator == "," else {}
    others[" "] = r"^[0-9]+ [0-9]+( .*)?[,;\t]"
    for other, pattern in others.items():
        if all(re.search(pattern, line) for line in bare):
            raise ValueError(
                f"both {other!r} and {separator!r} may separate the cells of {lines[0][:80]!r}; "
                "add a header row, or give the delimiter"
            )


def _check_titles(found: _TextLayout, lines: list[str]) -> None:
    """Raise if spaces pad the cells, or a skipped line may be a row."""
    separator = found.separator
    if separator == " ":
        for line in lines:
            if re.search("^ |  +[^ ]", _unquoted(line)):
                raise ValueError(f"{line[:80]!r} is padded with spaces; give ' ' as the delimiter")
        return
    if not found.above or not found.above[-1].strip(",;|\t "):
        return  # an empty row sets any title apart from the table
    for line in found.titles:
        if separator in _unquoted(line).rstrip(separator):
            raise ValueError(
                f"line {found.above.index(line) + 1} is {line[:80]!r}, and line "
                f"{len(found.above) + 1} has {len(found.types)} cells; remove it if it is a title, "
                "or give all rows as many cells"
            )


def _unquoted(line: str) -> str:
    return re.sub(r'"[^"]*"', '""', line)


def _without_remarks(head: list[str]) -> list[tuple[int, str]]:
    """Return the lines that are not comments or empty, each with its index.

    Above rows of numbers, a comment's `#` needs no space after it.
    """
    remark = _REMARK.match
    rows = itertools.dropwhile(lambda row: remark(row[1]), enumerate(head))
    kept = [(at, line) for at, line in rows if not remark(line) or line.count('"') % 2]
    rest = list(itertools.dropwhile(lambda row: row[1][0] in "#%", kept))
    return rest if rest and all(line[0].isdecimal() for _, line in rest) else kept


def _check_line_lengths(file: Path, which_file: str, bar: Bar) -> None:
    """Raise for a line over DuckDB's limit. DuckDB silently drops one that outgrows its buffer.

    `which_file` follows the line's number in the message.
    """
    start = done = 0  # where the current line begins, and how far the file has been read
    with opened(file) as stream:
        # No block goes beyond that line's limit, so the lines that end in it are short enough.
        while block := stream.read(start + _LONGEST_LINE + 1 - done):
            last = max(block.rfind(b"\n"), block.rfind(b"\r"))
            if last >= 0:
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
        f"line {max(feeds, returns) + 1:,}{which_file} is {text!r}: Maximum line size of "
        f"{_LONGEST_LINE} bytes exceeded. Fix or remove the line, or save the table as Parquet."
    )


def _head(file: Path) -> list[str]:
    """Return a file's first lines, up to the end of a row."""
    head = head_bytes(file, _HEAD_BYTES)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(head)
    except UnicodeDecodeError as error:
        line = head.count(b"\n", 0, error.start) + 1
        raise ValueError(f"line {line:,} is not text in UTF-8. {_ENCODING_HINT}.") from None
    lines = re.split(r"\r\n|\r|\n", text, maxsplit=_HEAD_LINES)
    if len(head) < _HEAD_BYTES and len(lines) <= _HEAD_LINES:
        return lines
    quotes = itertools.accumulate(line.count('"') - line.count('\\"') for line in lines[:-1])
    ends = [at + 1 for at, count in enumerate(quotes) if count % 2 == 0]
    return lines[: max(ends, default=1)]
