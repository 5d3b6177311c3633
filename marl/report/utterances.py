"""The tidy table of (meaning, message, action): one row for each thing said."""

import csv
import io
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from pathlib import Path

from marl.errors import UserError

MAX_ROWS = 1_000_000
MAX_BYTES = 200_000_000
MEANING = "meaning."
"""Starts the header of an attribute, so that one can be called `message` too."""
BEFORE = ("split", "episode", "step", "speaker")
AFTER = ("action", "speaker_action")
_NO_ATTRIBUTES = {*BEFORE, *AFTER, "", "id", "index", "success", "reward", "return"}

_MESSAGE = re.compile(r"messages?(?:_?(\d+))?")
_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)(e[-+]?\d{1,3})?", re.IGNORECASE)
_MISSING = re.compile(r"nan|null|#?n/a|#[\w/]+[!?]", re.IGNORECASE)
_ESCAPE = re.compile(r"\\(\\|x[0-9a-f]{2}|u[0-9a-f]{4}|U00(?:0[0-9a-f]|10)[0-9a-f]{4})")


@dataclass
class Utterances:
    """Columns of text, all of one length.

    Attributes:
        meanings: by attribute.
        messages: symbols with spaces between them.
        context: those of `BEFORE` and `AFTER` that are known. An empty action is one that was never taken.
        notes: what a reader of the results should know about where they came from.
    """

    meanings: dict[str, list[str]]
    messages: list[str]
    context: dict[str, list[str]]
    notes: list[str] = field(default_factory=list)


def printable(text: str) -> str:
    """With control characters spelled out, so that they cannot act on a terminal."""
    return "".join(c if c.isprintable() else _spelled(ord(c)) for c in text)


def has_fractions(text: str) -> bool:
    return any(_NUMBER.fullmatch(word) and not float(word).is_integer() for word in _words(text))


def write_table(table: Utterances, path: Path) -> None:
    columns = {name: table.context[name] for name in BEFORE if name in table.context}
    columns |= {MEANING + name: cells for name, cells in table.meanings.items()} | {"message": table.messages}
    columns |= {name: table.context[name] for name in AFTER if name in table.context}
    try:
        # With the byte-order mark, spreadsheets know that it is UTF-8.
        with path.open("w", encoding="utf-8-sig", newline="") as file:
            writer = csv.writer(file)
            writer.writerow(_protected(list(columns), blanks=True))
            cells = (_protected(column, blanks=name in AFTER) for name, column in columns.items())
            writer.writerows(zip(*cells, strict=True))
    except OSError as error:
        raise UserError(f"Cannot write {path}: {error.strerror}. Choose another place with --out.") from None


def read_table(path: Path, meaning: Sequence[str] | None = None, symbols: str | None = None) -> Utterances:
    """Args:
    meaning: the columns that are attributes. By default those whose header starts with `meaning`, or else all
        that have no other role.
    symbols: `words` or `characters`, for messages that could be read either way.
    """
    header, rows, lines = _read_cells(path)
    names, roles = [_restored(cell) for cell in header], [_role(cell) for cell in header]
    keys = [name if name.startswith(MEANING) else role for name, role in zip(names, roles, strict=True)]
    if twice := [key for key, count in Counter(keys).items() if key and count > 1]:
        raise UserError(f"{path} has two columns called {twice[0]!r}. Rename or remove one.")
    columns = [_Column(path, name, [row[i] for row in rows], lines) for i, name in enumerate(names)]
    parts = {i: int(match[1] or -1) for i, role in enumerate(roles) if (match := _MESSAGE.fullmatch(role))}
    if len(parts) > 1 and -1 in parts.values():
        raise UserError(f"{path} has messages in {[names[i] for i in parts]}. Keep one column, or numbered ones only.")
    free = [i for i in range(len(names)) if i not in parts]
    if meaning:
        chosen = list(dict.fromkeys(_find(path, name, {i: names[i] for i in free}) for name in meaning))
    else:
        chosen = [i for i in free if re.match(r"meanings?(_|\d|$)", roles[i])]
    guessed = [] if chosen else [i for i in free if roles[i] not in _NO_ATTRIBUTES]
    chosen = chosen or guessed
    context = {roles[i]: columns[i] for i in free if roles[i] in BEFORE + AFTER and i not in chosen}
    spoken = [columns[i].cells for i in sorted(parts, key=parts.__getitem__)]
    joined = [" ".join(cells) for cells in zip(*spoken, strict=True)]
    table = Utterances(
        meanings={_attribute(names[i]): columns[i].labels() for i in chosen},
        messages=_Column(path, "message", joined, lines).messages(symbols or ("words" if len(parts) > 1 else None)),
        context={role: column.labels(blanks=role != "speaker") for role, column in context.items()},
    )
    if len(table.meanings) < len(chosen):
        raise UserError(f"Two of {[names[i] for i in chosen]} in {path} name the same attribute. Rename one.")
    if len(chosen) == 1 and roles[chosen[0]] in ("meaning", "meanings"):
        table.meanings = _unpacked(columns[chosen[0]]) or table.meanings
    unused = [i for i in free if i not in chosen and roles[i] not in context and any(columns[i].cells)]
    if unused:
        table.notes.append(f"Columns left out: {', '.join(names[i] or f'number {i + 1}' for i in unused)}.")
    if guessed:
        table.notes.append(f"Taken as attributes: {', '.join(table.meanings)}. To choose others, use --meaning.")
    for name, cells in table.meanings.items() if len(guessed) > 1 else ():
        if len(set(cells)) == len(cells):
            table.notes.append(f"{name} differs in every row, like an id, which would distort the metrics.")
    return table


def _read_cells(path: Path) -> tuple[list[str], list[list[str]], list[int]]:
    """The header, the rows below it that hold something, and their line numbers."""
    try:
        if path.stat().st_size > MAX_BYTES:
            raise UserError(f"{path} is over the limit of {MAX_BYTES // 10**6} MB. Keep a sample of its rows.")
        text = io.StringIO(path.read_text(encoding="utf-8-sig")).readlines()
        start, separator = _find_header(path, text)
        reader = csv.reader(text[start:], delimiter=separator, skipinitialspace=True, strict=True)
        header = [cell.strip() for cell in next(reader)]
        rows: list[list[str]] = []
        lines = []
        for row in reader:
            if not any(cell.strip() for cell in row) or [cell.strip() for cell in row] == header:
                continue
            if any(cell.strip() for cell in row[len(header) :]) or any(header[len(row) :]):
                raise UserError(
                    f"{path}, line {start + reader.line_num}: expected {len(header)} cells, got {len(row)}. Remove "
                    f"notes and totals, and put quotes around a cell that holds {separator!r}."
                )
            if len(rows) == MAX_ROWS:
                raise UserError(f"{path} has over {MAX_ROWS:,} rows, which is the limit. Keep a sample of them.")
            rows.append(row + [""] * (len(header) - len(row)))
            lines.append(start + reader.line_num)
    except UnicodeDecodeError:
        raise UserError(f"{path} is not UTF-8 text. Save it as 'CSV UTF-8'.") from None
    except (OSError, csv.Error) as error:
        raise UserError(f"Cannot read {path} as a table: {error}. Save it again as 'CSV UTF-8'.") from None
    if not rows:
        raise UserError(f"{path} has no rows below its header.")
    return header, rows, lines


def _find_header(path: Path, text: Sequence[str]) -> tuple[int, str]:
    """The first line with a message column, and the separator that gives it the most cells."""
    for number, line in enumerate(text[:100]):
        splits = {separator: next(csv.reader([line], delimiter=separator)) for separator in ",;\t|"}
        fitting = [s for s, cells in splits.items() if any(_MESSAGE.fullmatch(_role(cell)) for cell in cells)]
        if fitting:
            return number, max(fitting, key=lambda separator: len(splits[separator]))
    raise UserError(
        f"{path} has no header with a 'message' column in its first 100 lines. It must be UTF-8 text with a header "
        "such as colour,shape,message, and commas, semicolons, tabs or bars between the cells."
    )


@dataclass
class _Column:
    path: Path
    name: str
    cells: list[str]
    lines: list[int]

    def labels(self, blanks: bool = False) -> list[str]:
        read: dict[str, str] = {}
        spellings: dict[str, str] = {}
        for cell in dict.fromkeys(self.cells):
            read[cell] = text = _restored(cell)
            if not cell.strip() and not blanks:
                raise self.error(cell, "is empty. Fill it in, remove the row, or name the attributes with --meaning")
            if _MISSING.fullmatch(cell.strip()):
                raise self.error(
                    cell, f"is {text!r}, a missing value. Remove the row, or if it is a word, start it with '"
                )
            if not cell.startswith("'") and (first := spellings.setdefault(_spelling(text), text)) != text:
                raise self.error(
                    cell,
                    f"is {text!r}, and an earlier one {first!r}. Spell them alike, or if they differ, start one with '",
                )
        return [read[cell] for cell in self.cells]

    def messages(self, symbols: str | None) -> list[str]:
        read = {}
        for cell in dict.fromkeys(self.cells):
            if not cell.strip():
                raise self.error(cell, "is empty. Remove the row, or write [] for a message of no symbols")
            if has_fractions(text := unicodedata.normalize("NFKC", _restored(cell))):
                raise self.error(cell, f"is {text!r}, but symbols must be discrete. Write whole numbers or words")
            if symbols != "characters" and any(map(_MISSING.fullmatch, _words(text))):
                raise self.error(cell, f"is {text!r}, with a missing value. Leave padding out, or remove the row")
            read[cell] = list("".join(_words(text))) if symbols == "characters" else _words(text)
        if symbols is None and all(len(words) <= 1 for words in read.values()):
            for cell, words in read.items():
                if words and not re.fullmatch(r".|-?(0|[1-9]\d*)(\.0*)?", words[0]):
                    raise self.error(
                        cell,
                        f"is {words[0]!r}, which could be one symbol or several. Put spaces between symbols, or pass "
                        "--symbols words or --symbols characters",
                    )
        joined = {cell: " ".join(map(as_symbol, words)) for cell, words in read.items()}
        return [joined[cell] for cell in self.cells]

    def error(self, cell: str, problem: str) -> UserError:
        return UserError(f"{self.path}, line {self.lines[self.cells.index(cell)]}: the {self.name!r} cell {problem}.")


def as_symbol(word: str) -> str:
    """Tools that pad with NaN write the symbol 3 as 3.0."""
    return re.sub(r"^(-?\d+)\.0*$", r"\1", word)


def _words(text: str) -> list[str]:
    return [word.strip("'\"") or word for word in re.findall(r"[^\s,;\[\]()]+", text)]


def _unpacked(column: _Column) -> dict[str, list[str]]:
    """A single column of lists, such as `[0, 2]` or `0 2`, as one attribute for each place."""
    cells = column.labels()
    if not all(re.fullmatch(r"[\[(].*[\])]|[\d\s,]+", cell) for cell in set(cells)):
        return {}
    rows = [_words(cell) for cell in cells]
    for cell, row in zip(column.cells, rows, strict=True):
        if len(row) != len(rows[0]):
            raise column.error(cell, f"has {len(row)} values, and the first {len(rows[0])}. Give each as many")
    return {f"attribute_{i}": list(values) for i, values in enumerate(zip(*rows, strict=True))}


def _find(path: Path, wanted: str, names: dict[int, str]) -> int:
    exact = [i for i, name in names.items() if wanted in (name, _attribute(name))]
    loose = [i for i, name in names.items() if _role(wanted) in (_role(name), _role(_attribute(name)))]
    if not loose:
        raise UserError(f"{path} has no column {wanted!r} for --meaning. Choose from {list(names.values())}.")
    return (exact or loose)[0]


def _attribute(name: str) -> str:
    return re.sub(r"(?i)^meaning[._ -](?=.)", "", name, count=1)


def _role(header: str) -> str:
    return re.sub(r"[\s._-]+", "_", _restored(header).strip('"').casefold())


def _spelling(text: str) -> str:
    """Equal for two cells that a person would take for one value."""
    plain = "".join(filter(str.isprintable, " ".join(unicodedata.normalize("NFKC", text).casefold().split())))
    return str(Decimal(plain).normalize()) if _NUMBER.fullmatch(plain) else plain.rstrip(".")


def _protected(cells: Sequence[str], blanks: bool) -> Iterable[str]:
    """A leading apostrophe marks exact text: what a spreadsheet would run, or reading would change or refuse."""
    spellings = Counter(map(_spelling, distinct := set(cells)))
    written = {}
    for text in distinct:
        formula = text.startswith(("=", "+", "-", "@")) and not re.fullmatch(r"-\d+(\.\d+)?", text)
        changed = _restored(text) != text or not text.isprintable()
        refused = _MISSING.fullmatch(text) or spellings[_spelling(text)] > 1 or not (text or blanks)
        escaped = re.sub(r" $", r"\\x20", printable(text.replace("\\", "\\\\")))
        written[text] = "'" + escaped if formula or changed or refused else text
    return map(written.__getitem__, cells)


def _restored(cell: str) -> str:
    if not (cell := cell.strip()).startswith("'"):
        return unicodedata.normalize("NFC", cell)
    return _ESCAPE.sub(lambda match: "\\" if match[1] == "\\" else chr(int(match[1][1:], 16)), cell[1:])


def _spelled(code: int) -> str:
    return f"\\x{code:02x}" if code < 0x100 else f"\\u{code:04x}" if code < 0x10000 else f"\\U{code:08x}"
