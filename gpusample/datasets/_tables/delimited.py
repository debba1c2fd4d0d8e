"""CSV and TSV as a table, in which every cell stays text and no line is lost unsaid."""

import re
from collections.abc import Callable
from pathlib import Path

from gpusample.datasets._tables.database import Database, literal
from gpusample.datasets._tables.sniffing import (
    COMMENT,
    EMPTY,
    check_line_lengths,
    check_same_lines_above,
    first_row,
    sniff,
)
from gpusample.datasets._tables.table import MISSING, Column, Table, counted
from gpusample.datasets._tables.values import looks_typed

_ID_NAME = re.compile(
    r"#?(source|target|src|dst|dest|destination|from|to|head|tail|node|id|key|name|user|item)"
    r"([ _.:]?(node|id|name))*|\w+[ _.]id",
    re.IGNORECASE,
)
_LINE_END = "[\r\n]"
_OPEN_QUOTE = "a quote in this comment takes in the lines below it"
_MOST_REJECTS = 100_000  # lines of spaces and comments among the rows


class TextTable(Table):
    """One or more text files. Its first row counts as the header until `settle_header`."""

    def __init__(
        self, db: Database, name: str, files: list[Path], links: list[str], hive: bool, least: int
    ) -> None:
        super().__init__(db, name, "", [])
        with db.sink.bar(f"Checking the lines of {name}", None, "B") as bar:
            for file in files:
                check_line_lengths(file, f" of {file}" if len(files) > 1 else "", bar)
        self._layout = layout = sniff(db, files[0], least)
        self._files, self._links, self._hive, self._rejects = files, links, hive, db.new_name()
        self._options, self.separator = layout.options(len(layout.above)), layout.separator
        self._first = first_row(db, links[0], self._options)
        if self._first != layout.first_row and "\n" not in "".join(layout.first_row):
            raise ValueError(
                f"line {len(layout.above) + 1} cannot be read as a row; a quote above it may be "
                "out of place, or the file may have two kinds of line end, such as CRLF and LF"
            )
        mark = "^[#%]+$" if self.separator == " " else "^[#%]+ "
        self.is_comment = f"if(c0 < '&', regexp_matches(c0, '{mark}'), false)"
        self._read_as(header=True)
        if skipped := [line for line in layout.above if not re.match(EMPTY, line)]:
            count = counted(len(skipped), "line")
            self.notes.append(f"Skipped {count} above the table, from {skipped[0][:60]!r}.")

    def _read_as(self, header: bool) -> None:
        for file in () if header else self._files[1:]:  # a header shows where each part begins
            check_same_lines_above(file, self._layout)
        self.source = (
            f"read_csv([{', '.join(map(literal, self._links))}], {self._options}, "
            f"header = {header}, hive_partitioning = {self._hive}, hive_types_autocast = false, "
            f"store_rejects = true, rejects_table = '{self._rejects}', "
            f"rejects_scan = '{self._rejects}_scans', rejects_limit = {_MOST_REJECTS})"
        )
        names = self._first if header else self._names_in_comment()
        names = names + [name for name, _ in self.db.columns(self.source)[len(names) :]]
        self.columns = [Column(at, name, "VARCHAR") for at, name in enumerate(names)]
        vars(self).pop("sample", None)

    def _names_in_comment(self) -> list[str]:
        """As in SNAP's `# FromNodeId  ToNodeId`."""
        last, width = "".join(self._layout.above[-1:]), len(self._layout.types)
        names = [name.strip() for name in last.strip("#% ").split(self.separator)]
        fits = (
            last.startswith(("#", "%")) and len(names) == width and not any(map(looks_typed, names))
        )
        return names if fits else [""] * width

    def named(self, name: str) -> list[Column]:
        found = super().named(name)
        if not found and name in self._names_in_comment():
            with self.db.naming(self.name):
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
        usual = named or all(_ID_NAME.fullmatch(column.name) for column in ids)
        with self.db.naming(self.name):
            verdict = usual or self._is_header(ids)
        if verdict is None and not is_id():
            verdict = True
            self.notes.append("The first row is taken as a header, since no other row has its ids.")
        with self.db.naming(self.name):
            if not usual:
                self._check_no_later_header(ids)
            if verdict:
                self._keep_header()
            else:
                self._drop_header()

    def _is_header(self, ids: list[Column]) -> bool | None:
        """The sniffer's verdict, where words above numbers or dates bear it out."""
        sample, columns = self.sample, self.columns[: len(self._first)]
        if any(own.name in sample[other] for own in ids for other in ids):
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
        if len(found := self.db.rows(f"{query} AND {others}")) == 1:
            raise ValueError(
                f"the row of {found[0][0]!r} looks like a header, but is not the first; remove the "
                "lines above it, or if it is data, add a header such as source,target"
            )

    def _drop_header(self) -> None:
        titles, row_like = self._layout.titles, f"^[0-9]+[{self.separator}]|[{self.separator}]$"
        if len(titles) > 1 or any(re.search(row_like, title) for title in titles):
            raise ValueError(
                f"it has no header, so {titles[0][:80]!r} may be a title or a row; add a header"
            )
        self._read_as(header=False)
        self.notes.append("The first row is data, and not a header.")

    def _keep_header(self) -> None:
        for file, link in zip(self._files[1:], self._links[1:], strict=True):
            if (row := first_row(self.db, link, self._options)) != self._first:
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
            "cells by commas, tabs, semicolons, | or single spaces"
        )

    def key(self, column: Column) -> str:
        cell = column.sql  # few have a space, and trimming all would take longer than parsing
        return (
            f"CASE WHEN {cell} = '\\N' OR {self.is_comment} THEN NULL "
            f"WHEN contains({cell}, ' ') THEN nullif({column.text}, '') ELSE {cell} END"
        )

    def check_comments(self) -> None:
        cells = f"concat_ws({literal(self.separator)}, {', '.join(c.sql for c in self.columns)})"
        has_lines = f"regexp_matches({cells}, {literal(_LINE_END)})"
        if text := self.first(cells, f"{self.is_comment} AND {has_lines}"):
            raise ValueError(f"it has {str(text)[:80]!r}: {_OPEN_QUOTE}. Mend or remove the line.")

    def check_lines(self) -> None:
        """Only comments and empty rows, each of one whole line, may have failed to parse."""
        word = f"[#%][^{self.separator}]*$"
        found = self.db.rows(
            f"SELECT line, csv_line, error_message, file_path FROM {self._rejects} "
            f"JOIN {self._rejects}_scans USING (scan_id, file_id) "
            "WHERE error_type = 'LINE SIZE OVER MAXIMUM' "
            "OR (error_type = 'UNQUOTED VALUE' AND NOT contains(csv_line, '\"')) "
            "OR NOT regexp_matches(trim(csv_line, $1), $2) "
            "OR regexp_matches(trim(csv_line, $1), $3) ORDER BY ALL LIMIT 1",
            *(" \r\n", f"^({COMMENT}|{word}|{EMPTY})", _LINE_END),
        )
        for line, text, cause, link in found:
            part = f" of {link}" if len(self._links) > 1 else ""
            mend = "Save the file as UTF-8" if "unicode" in cause else "Mend or remove the line"
            cause = cause.strip().partition("\n")[0].rstrip(".")
            if re.match(COMMENT, text.strip()) and re.search(_LINE_END, text.strip()):
                cause = _OPEN_QUOTE
            raise ValueError(f"line {line:,}{part} is {text.strip()[:80]!r}: {cause}. {mend}.")
        query = f"SELECT scan_id FROM {self._rejects} GROUP BY ALL HAVING count(*) >= ?"
        if self.db.rows(query, _MOST_REJECTS):
            raise ValueError(
                f"it has {_MOST_REJECTS:,} or more comments among its rows; remove them"
            )
