"""The made-up repository in which the shipped recordings' agent works: a small warehouse service."""

import zlib
from string import Template

# For each module: its record, its amount, the text that it is found by, its date, and its states in order.
MODULES = {
    "invoices": ("invoice", "cents", "customer", "due", "draft sent paid"),
    "orders": ("order", "units", "buyer", "placed", "open picked shipped"),
    "parcels": ("parcel", "grams", "carrier", "collected", "packed labelled delivered"),
    "refunds": ("refund", "cents", "reason", "requested", "asked approved settled"),
    "pallets": ("pallet", "cartons", "aisle", "counted", "inbound stored emptied"),
    "shifts": ("shift", "minutes", "worker", "worked", "planned started signed"),
}

MODULE = Template('''"""Stores and queries ${one}s."""

import sqlite3
from dataclasses import dataclass
from datetime import date

from depot.errors import Conflict, NotFound

STATES = ("$first", "$second", "$last")
COLUMNS = "id, $label, $amount, $day, state"
PAGE_SIZE = 50


@dataclass(frozen=True)
class $One:
    id: int
    $label: str
    $amount: int
    $day: date
    state: str

    @classmethod
    def from_row(cls, row: tuple) -> "$One":
        return cls(row[0], row[1], row[2], date.fromisoformat(row[3]), row[4])


def create(db: sqlite3.Connection, $label: str, $amount: int, $day: date) -> $One:
    if not $label.strip():
        raise ValueError("the $label is empty")
    if $amount <= 0:
        raise ValueError(f"$amount must be positive, not {$amount}")
    cursor = db.execute(
        "INSERT INTO ${one}s ($label, $amount, $day, state) VALUES (?, ?, ?, ?)",
        ($label.strip(), $amount, $day.isoformat(), STATES[0]),
    )
    return get(db, cursor.lastrowid)


def get(db: sqlite3.Connection, ${one}_id: int) -> $One:
    row = db.execute(f"SELECT {COLUMNS} FROM ${one}s WHERE id = ?", (${one}_id,)).fetchone()
    if row is None:
        raise NotFound("$one", ${one}_id)
    return $One.from_row(row)


def advance(db: sqlite3.Connection, ${one}_id: int) -> $One:
    """Moves it from $first to $second, or from $second to $last."""
    $one = get(db, ${one}_id)
    if $one.state == STATES[-1]:
        raise Conflict(f"$one {${one}_id} is already $last")
    following = STATES[STATES.index($one.state) + 1]
    db.execute("UPDATE ${one}s SET state = ? WHERE id = ?", (following, ${one}_id))
    return get(db, ${one}_id)


def page(db: sqlite3.Connection, number: int = 1) -> list[$One]:
    """Pages are numbered from 1, newest first."""
    rows = db.execute(
        f"SELECT {COLUMNS} FROM ${one}s ORDER BY $day DESC LIMIT ? OFFSET ?",
        (PAGE_SIZE, (number - 1) * PAGE_SIZE),
    )
    return [$One.from_row(row) for row in rows]


def between(db: sqlite3.Connection, start: date, end: date) -> list[$One]:
    """Both days are included."""
    rows = db.execute(
        f"SELECT {COLUMNS} FROM ${one}s WHERE $day >= ? AND $day < ?",
        (start.isoformat(), end.isoformat()),
    )
    return [$One.from_row(row) for row in rows]


def ${amount}_by_$label(db: sqlite3.Connection, start: date, end: date) -> dict[str, int]:
    totals: dict[str, int] = {}
    for $one in between(db, start, end):
        totals[$one.$label] = totals.get($one.$label, 0) + $one.$amount
    return dict(sorted(totals.items(), key=lambda item: -item[1]))
''')

TESTS = Template("""from datetime import date

import pytest

from depot import ${one}s
from depot.errors import Conflict, NotFound


def test_starts_as_$first(db):
    $one = ${one}s.create(db, " north ", 120, date(2025, 3, 4))
    assert ($one.$label, $one.state) == ("north", "$first")


@pytest.mark.parametrize("$amount", [0, -5])
def test_refuses_no_$amount(db, $amount):
    with pytest.raises(ValueError, match="positive"):
        ${one}s.create(db, "north", $amount, date(2025, 3, 4))


def test_unknown_id(db):
    with pytest.raises(NotFound):
        ${one}s.get(db, 404)


def test_stops_at_$last(db):
    $one = ${one}s.create(db, "south", 7, date(2025, 3, 9))
    assert [${one}s.advance(db, $one.id).state for _ in range(2)] == ["$second", "$last"]
    with pytest.raises(Conflict):
        ${one}s.advance(db, $one.id)


def test_totals(db):
    for $label, $amount in [("north", 30), ("south", 45), ("north", 25)]:
        ${one}s.create(db, $label, $amount, date(2025, 3, 12))
    totals = ${one}s.${amount}_by_$label(db, date(2025, 3, 1), date(2025, 3, 31))
    assert totals == {"north": 55, "south": 45}
""")

NOTES = """# Depot

Depot keeps the books of a small warehouse: what was ordered, packed, billed and sent back, and who worked
when. It is one Python package over one SQLite file, with a thin HTTP layer that the scanners on the floor and
the office's spreadsheet both call.

## Conventions
- Each table has one module in depot/ and one file in tests/. Modules do not import each other.
- Money is whole cents and weight is whole grams. No float is ever stored.
- Dates are ISO text in the database and `datetime.date` everywhere else. The warehouse has one time zone.
- A function takes the connection first and never commits. The HTTP layer commits once a request succeeds.
- SQL takes its values as parameters. Only constants of the module may be formatted into a statement.
- A missing row is `NotFound`, a step out of order is `Conflict`, and a bad argument is `ValueError`.
- A schema change is a new numbered file in migrations/. A file that has been released is never edited.

## Checks
Run `pytest -v` before you call anything done. The `db` fixture gives each test an empty database in memory.
The office closes its books on the first working day of a month, so changes to reports need a regression test.
"""


def files() -> dict[str, str]:
    made = {"NOTES.md": NOTES, "logs/api.log": log()}
    for number, (name, (one, amount, label, day, states)) in enumerate(MODULES.items(), 1):
        words = {"one": one, "One": one.title(), "amount": amount, "label": label, "day": day}
        words |= zip(["first", "second", "last"], states.split(), strict=True)
        made[f"depot/{name}.py"] = MODULE.substitute(words)
        made[f"tests/test_{name}.py"] = TESTS.substitute(words)
        made[f"migrations/{number:03}_{name}.sql"] = (
            f"CREATE TABLE {name} (\n    id INTEGER PRIMARY KEY,\n    {label} TEXT NOT NULL,\n"
            f"    {amount} INTEGER NOT NULL,\n    {day} TEXT NOT NULL,\n    state TEXT NOT NULL\n);\n"
        )
    return dict(sorted(made.items()))


def log() -> str:
    """Pages of parcels are slow in it. A checksum stands in for chance, to be the same in every Python."""
    lines = []
    for number in range(48):
        chance = zlib.crc32(bytes([number]))
        name = "parcels" if number % 4 == 0 else list(MODULES)[chance % len(MODULES)]
        is_page = number % 2 == 0
        target = f"/{name}?page={1 + chance % 9}" if is_page else f"/{name}/{chance % 9000}"
        milliseconds = 2 + chance % 30 + (1800 + chance % 700 if is_page and name == "parcels" else 0)
        lines.append(
            f"09:{number:02}:{chance % 60:02} scanner-{chance % 7} GET {target} 200 {milliseconds}ms"
        )
    return "\n".join(lines) + "\n"
