"""Decide what each column of a table is for. The user's keys decide, or else the cells where they leave no doubt."""

import functools
import re
import shlex
from collections import Counter
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from marl.data.cells import BLANK, MISSING, NUMBER, tidy, value_of
from marl.data.columns import numbers_in
from marl.data.dataset import listed, require_size
from marl.data.image_folders import SUFFIXES
from marl.data.preparation import Preparation
from marl.data.sheet import Column, Sheet, TableKeys
from marl.errors import UserError, unknown

MAX_WHOLE_VALUES = 20
"""A column of whole numbers with more values than this is continuous, unless the user says otherwise."""
MIN_ROWS_FOR_IDS = 10
"""In a shorter table, an attribute may well differ in every row."""
UNNAMED = ("", "unnamed: 0")
"""What pandas and R call their index, and what pandas calls it once it has read that."""

_FORMATTED_NUMBER = re.compile(r"[-+(\u2212]?[$€£]? ?-?\d[\d.,' \u2019]*[%$€£)]?")
_WITH_UNIT = re.compile(r"[-+\u2212]?(\d[\d.,]*) ?((?:[^\W\d_]|°)[^\d ]{0,9})")
_ID_NAME = re.compile(r"(?i:(.*[ _.-])?(id|uuid|idx|no|nr)\.?|id[ _.-].*|index|key|#)|.*[a-z]I[Dd]")


def find_name(what: str, wanted: str, names: Sequence[str]) -> str:
    """Return the name as the file spells it."""
    for name in names:
        if name.casefold() == tidy(wanted).casefold():
            return name
    raise unknown(what, wanted, names)


def given_roles(names: Sequence[str], keys: TableKeys) -> dict[str, str]:
    roles: dict[str, str] = {}
    for key, role in (
        ("id_column", "id"),
        ("label_column", "label"),
        ("ignore_columns", "ignored"),
        ("continuous_columns", "continuous"),
        ("category_columns", "category"),
    ):
        wanted = getattr(keys, key) or ()
        for spelled in [wanted] if isinstance(wanted, str) else wanted:
            name = find_name(f"column in task.{key}:", spelled, names)
            if roles.setdefault(name, role) != role and (roles[name], role) != ("label", "category"):
                raise UserError(f"The column '{name}' is given as both {roles[name]} and {role}. Choose one.")
    return roles


def trained_roles(names: Sequence[str], keys: TableKeys, like: Preparation) -> dict[str, str]:
    """Return the roles that the columns had in a run's data. The keys may name another id or label."""
    given = given_roles(names, keys)
    trained = {name.casefold(): "category" if values else "continuous" for name, values in like.columns}
    for name, role in given.items():
        if trained.get(name.casefold(), role) != role:
            raise UserError(
                f"The run was trained with '{name}' as {trained[name.casefold()]}, so it cannot be {role} now. Leave "
                "it out of the task's column keys."
            )
    for role, column in (("id", like.id), ("label", like.label)):
        if (chosen := next((name for name in given if given[name] == role), column)) is not None:
            trained[chosen.casefold()] = role
    return {name: trained[name.casefold()] for name in names if name.casefold() in trained}


def names_rows(column: Column) -> bool:
    """Whether the column is called id, or holds the names of image files."""
    return column.name.casefold() == "id" or all(cell.lower().endswith(SUFFIXES) for cell in column.cells)


def all_roles(columns: Mapping[str, Column], sheet: Sheet, keys: TableKeys) -> dict[str, str]:
    """Return `id`, `label`, `category`, `continuous`, or why it is left out, for each column."""
    names, doubtful, width = list(columns), [], 0
    roles, things = given_roles(names, keys), functools.cache(lambda: len(set(sheet.rows)))
    # A column called id comes first, to be the id, and an index last. Words precede numbers, to meet a limit early.
    order = {x: (x.casefold() != "id", x.casefold() in UNNAMED, columns[x].cells[0][:1].isdecimal()) for x in names}
    for name in (name for name in sorted(names, key=order.__getitem__) if name not in roles):
        counts = Counter((column := columns[name]).cells)
        many = len(counts) >= min(MIN_ROWS_FOR_IDS, len(sheet.rows)) or name.casefold() == "id"
        if all(value_of(cell) == value_of(column.cells[0]) for cell in counts):
            roles[name] = "left out, as it is the same in every row"
        elif len(names) > 1 and (name.casefold() in UNNAMED or (many and names_rows(column))):
            roles[name] = "left out, as it is a further id" if "id" in roles.values() else "id"
        else:
            numeric = _is_numeric(counts)
            roles[name] = "continuous" if numeric and keys.continuous_columns is None else "category"
            if _could_be_id(column, list(counts), numeric, names, things):
                doubtful.append(name)
            else:
                width += len(counts) if roles[name] == "category" else 1
                fix = "Each value of a category is a feature. Use fewer rows, or task.ignore_columns."
                require_size(f"With the column '{name}', {sheet.path}", len(sheet.rows), width, fix)
    for name in [name for name, role in roles.items() if role == "continuous" and keys.continuous_columns is None]:
        values = np.unique(numbers_in(columns[name], sheet.separator))
        if len(values) <= MAX_WHOLE_VALUES and (values == values.round()).all():
            roles[name] = "category"
    if doubtful:
        raise _doubt(columns[doubtful[0]], roles)
    return roles


def _is_numeric(counts: Counter[str]) -> bool:
    """Whether most cells are numbers. Those with a unit count too, unless they make a fair category, as '4 legs' do."""
    balance, measures = 0, {}
    for cell, count in counts.items():
        if NUMBER.fullmatch(cell) or _FORMATTED_NUMBER.fullmatch(cell):
            balance += count
        elif match := _WITH_UNIT.fullmatch(cell):
            measures[match[1], match[2]] = count
        elif not (BLANK.fullmatch(cell) or MISSING.fullmatch(cell)):
            balance -= count
    few = len(measures) <= MAX_WHOLE_VALUES and all(number.isdecimal() for number, _ in measures)
    if few or len({unit for _, unit in measures}) > 3:
        return balance > sum(measures.values())
    return balance + sum(measures.values()) > 0


def _could_be_id(column: Column, values: list[str], numeric: bool, names: list[str], things: Callable[[], int]) -> bool:
    """`things` counts the table's different rows."""
    if len(values) < MIN_ROWS_FOR_IDS or (numeric and not all(x.isdecimal() and len(x) < 100 for x in values)):
        return False
    if len(names) == 1:  # It is all that agents could see, which is right unless it holds sentences.
        return 2 * sum(len(value.split()) > 3 for value in values) > len(values)
    if _ID_NAME.fullmatch(column.name):
        return True
    if len(values) < 0.9 * things():
        return False
    if not numeric or column.name == names[0] or column.name.casefold().endswith("id"):
        return True
    numbers = list(map(int, values))
    return max(numbers) - min(numbers) < 2 * len(numbers) or any(x[0] == "0" and x != "0" for x in values)


def _doubt(column: Column, roles: Mapping[str, str]) -> UserError:
    def quoted(name: str) -> str:
        return name if re.fullmatch(r"\w+", name) else f'"{name}"'

    measures = ",".join(quoted(name) for name in sorted(roles) if roles[name] == "continuous")
    fix = "If it holds texts, set task.text_column and task.encoder; if categories, task.category_columns."
    if roles[column.name] == "continuous":
        fix = f"If it is a measure, set {shlex.quote(f'task.continuous_columns=[{measures}]')}."
    elif column.cells[0].isdecimal():
        fix = "If agents are to see it, name it in task.category_columns or task.continuous_columns."
    return UserError(
        f"{column.path}: it is unclear whether the column '{column.name}' ({listed(column.cells[:4], 3)[:120]}) names "
        f"the rows or describes them. If it names them, set {shlex.quote(f'task.id_column={quoted(column.name)}')} "
        f"or, if there is an id already, add it to task.ignore_columns. {fix}"
    )
