#!/usr/bin/env python3
"""Write three recordings for replay.py, of a scripted coding agent at work in a made-up repository."""

import argparse
from pathlib import Path

from agent.project import MODULES
from agent.recording import Recording
from agent.scripted import Agent
from report import write

TITLE = "Name this conversation for a list of recent ones, in six words at most. Answer with the name alone."
COMMIT = "Write a commit message for the work in this conversation: a short subject, then why it was needed."


def fix() -> Recording:
    """Short answers and small edits."""
    a = Agent("fix")
    a.user(
        "The office says that March's invoice total is too low. Can you find out why?",
        ["depot/invoices.py", "tests/test_invoices.py"],
    )
    a.turn("I'll see where the total is used.", a.search("cents_by_customer", ""))
    a.aside(TITLE, "March invoice total too low")
    test = """

def test_last_day_counts(db):
    invoices.create(db, "north", 900, date(2025, 3, 31))
    assert invoices.cents_by_customer(db, date(2025, 3, 1), date(2025, 3, 31)) == {"north": 900}
"""
    a.turn(
        "`between` promises both days, but compares the end with `<`. A test should show it.",
        a.append("tests/test_invoices.py", test),
        a.pytest("tests/test_invoices.py", "test_last_day_counts", "E   assert {} == {'north': 900}"),
    )
    a.turn("It fails as expected. Now the fix.", a.replace("depot/invoices.py", "due < ?", "due <= ?"))
    a.turn("The other modules may have the same mistake.", a.search(r"def between|included| <=? \?", "depot"))
    a.turn(
        "All five others do. I'll read the two that feed the books.",
        *map(a.view, ["depot/refunds.py", "depot/orders.py"]),
    )
    a.turn(
        "Both say that the end is included, so they get the same change.",
        a.replace("depot/refunds.py", "requested < ?", "requested <= ?"),
        a.replace("depot/orders.py", "placed < ?", "placed <= ?"),
    )
    a.turn("Running everything.", a.pytest())
    a.turn(
        "Invoices due on the last day of a range were left out, so March lacked the 31st. I fixed `between` "
        "for invoices, refunds and orders and added a regression test; all tests pass. Parcels, pallets and "
        "shifts have the same comparison, and I have not touched them."
    )
    a.user("Fix those too, please.")
    rest = ["parcels", "pallets", "shifts"]
    a.turn("Reading them first.", *(a.view(f"depot/{name}.py") for name in rest))
    edits = [
        a.replace(f"depot/{name}.py", f"{MODULES[name][3]} < ?", f"{MODULES[name][3]} <= ?") for name in rest
    ]
    a.turn("The same one-character change in each.", *edits, a.pytest())
    a.turn("All six modules now include the last day, and the tests pass. Past monthly reports need a rerun.")
    return a.recording


def feature() -> Recording:
    """Long answers that write code, and large results."""
    a = Agent("feature")
    a.user(
        "Add a CSV export for orders in a range of dates. The office opens it in Excel.",
        ["depot/orders.py", "tests/test_orders.py"],
    )
    a.turn(
        "I'll check for an existing export, and see the schema.",
        a.search("csv", ""),
        a.view("migrations/002_orders.sql"),
    )
    a.aside(TITLE, "CSV export for orders")
    export = '''"""Writes records as CSV for the office's spreadsheet."""

import csv
import io
from collections.abc import Iterable
from dataclasses import astuple, fields


def as_text(value: object) -> object:
    """A spreadsheet runs a cell that starts like a formula."""
    if isinstance(value, str) and value.startswith(("=", "+", "-", "@")):
        return "'" + value
    return value


def as_csv(kind: type, records: Iterable) -> bytes:
    """With a byte order mark, without which Excel misreads accented names."""
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(field.name for field in fields(kind))
    for record in sorted(records, key=lambda record: record.id):
        writer.writerow(map(as_text, astuple(record)))
    return text.getvalue().encode("utf-8-sig")
'''
    a.turn("There is none. One function can serve any record.", a.append("depot/export.py", export))
    tests = """from datetime import date

from depot import export, orders


def lines(db):
    found = orders.between(db, date(2025, 5, 1), date(2025, 5, 20))
    return export.as_csv(orders.Order, found).decode("utf-8").splitlines()


def test_empty_range_has_a_header(db):
    assert lines(db) == ["\\ufeffid,buyer,units,placed,state"]


def test_commas_are_quoted(db):
    orders.create(db, "Hale, Moor and Sons", 12, date(2025, 5, 2))
    assert lines(db)[1] == '1,"Hale, Moor and Sons",12,2025-05-02,open'


def test_formula_stays_text(db):
    orders.create(db, "=1+1", 3, date(2025, 5, 2))
    assert lines(db)[1].startswith("1,'=1+1,")
"""
    a.turn("Now its tests.", a.append("tests/test_export.py", tests), a.pytest())
    a.turn(
        "`export.as_csv` in depot/export.py turns any list of records into a file for Excel. It quotes "
        "commas, keeps a buyer's name from running as a formula, and marks the encoding. Three new tests "
        "pass."
    )
    a.user("Good. They also want one sheet with the month's totals from all the other tables.")
    others = [name for name in MODULES if name != "orders"]
    a.turn(
        "I need to see what each offers, money first.",
        a.view("depot/invoices.py"),
        a.view("depot/refunds.py"),
    )
    a.turn(
        "And the remaining three.", *(a.view(f"depot/{name}.py") for name in ["parcels", "pallets", "shifts"])
    )
    sources = "".join(
        f'    ("{n}", "{MODULES[n][1]}", {n}.{MODULES[n][1]}_by_{MODULES[n][2]}),\n' for n in others
    )
    summary = f'''"""The month's totals from every table but orders."""

import sqlite3
from dataclasses import dataclass
from datetime import date

from depot import {", ".join(sorted(others))}

SOURCES = [
{sources}]


@dataclass(frozen=True)
class Total:
    id: int
    table: str
    name: str
    amount: int
    unit: str


def totals(db: sqlite3.Connection, start: date, end: date) -> list[Total]:
    found: list[Total] = []
    for table, unit, query in SOURCES:
        for name, amount in query(db, start, end).items():
            found.append(Total(len(found) + 1, table, name, amount, unit))
    return found
'''
    a.turn(
        "Each has a function for totals, so the sheet only joins them.", a.append("depot/summary.py", summary)
    )
    test = """from datetime import date

from depot import parcels, shifts, summary


def test_each_table_keeps_its_unit(db):
    parcels.create(db, "rail", 1500, date(2025, 5, 6))
    shifts.create(db, "Ines", 480, date(2025, 5, 7))
    found = summary.totals(db, date(2025, 5, 1), date(2025, 5, 31))
    assert [(total.name, total.amount, total.unit) for total in found] == [
        ("rail", 1500, "grams"),
        ("Ines", 480, "minutes"),
    ]
"""
    a.turn("A test across two tables.", a.append("tests/test_summary.py", test), a.pytest())
    a.aside(COMMIT, "Export orders and monthly totals as CSV\n\nThe office copied these figures out by hand.")
    a.turn(
        "`summary.totals` lists each table's totals with their unit, and `export.as_csv` writes them. All "
        "tests pass. One thing that I left alone: every `between` omits the last day, though it says "
        "otherwise."
    )
    return a.recording


def thinking() -> Recording:
    """Thinking before every answer, which some templates drop from earlier turns at a user's next message."""
    a = Agent("thinking", thinks=True)
    a.user(
        "The scanners freeze for a couple of seconds now and then. Any idea?",
        ["depot/parcels.py", "tests/test_parcels.py"],
    )
    a.turn(
        "I'll start with the request log.",
        a.view("logs/api.log"),
        thought="A freeze that comes and goes could be a lock held by a writer, the radio network, or one "
        "slow query. The programmer attached the parcels module, but that may only be a hunch. The log has "
        "times for each request. If all routes are slow at the same moments it is a lock; if one route "
        "always is, a query.",
    )
    a.aside(TITLE, "Scanners freeze now and then")
    plan = "sqlite3 depot.db 'EXPLAIN QUERY PLAN SELECT * FROM parcels ORDER BY collected DESC LIMIT 50'"
    a.turn(
        "Only pages of parcels are slow. Let me see the schema and the query plan.",
        a.search("", "migrations"),
        a.shell(plan, "QUERY PLAN\n|--SCAN parcels\n`--USE TEMP B-TREE FOR ORDER BY"),
        thought="Every slow line is a page of parcels, at about two seconds, on any scanner and for any "
        "page number. Single parcels come back in milliseconds, so the table is not locked. The page number "
        "makes no difference, so it is not the offset. That leaves the sort, which reads all rows if it has "
        "no index.",
    )
    index = "CREATE INDEX parcels_by_day ON parcels (collected DESC, id DESC);\n"
    a.turn(
        "Each page sorts the whole table. I'll add an index.",
        a.append("migrations/007_parcels_by_day.sql", index),
        a.replace("depot/parcels.py", "collected DESC", "collected DESC, id DESC"),
        a.pytest("tests/test_parcels.py"),
        thought="The plan confirms a scan and a temporary tree. Released migrations may not be edited, so "
        "the index goes in a seventh. Many parcels share a day, and their order within it is not defined, "
        "so a new plan could shuffle them between pages. I should break ties by id, in the index and the "
        "query alike.",
    )
    a.turn(
        "Each page of parcels sorted the whole table. Migration 007 adds an index, and `page` now breaks "
        "ties by id. The parcel tests pass. I have not applied the migration to depot.db.",
        thought="The tests pass, though none measures speed. The live database is not mine to migrate "
        "without being asked, so I must not claim that the freeze is gone, only say what is ready.",
    )
    a.user("Will the other tables hit the same wall?")
    sizes = zip(MODULES, [20114, 31877, 2904551, 1203, 8450, 15630], strict=True)
    counts = "; ".join(f"SELECT '{name}', count(*) FROM {name}" for name in MODULES)
    a.turn(
        "That depends on their sizes and queries.",
        a.shell(f'sqlite3 depot.db "{counts}"', "\n".join(f"{name}|{size}" for name, size in sizes)),
        a.search("ORDER BY|WHERE", "depot"),
        thought="No migration had an index, so probably yes, but when is a matter of rows. An index also "
        "slows each insert a little. I want the counts, and each statement that filters or sorts, before I "
        "advise.",
    )
    a.turn(
        "Orders and invoices are next in size. I'll read them.",
        *map(
            a.view, ["depot/orders.py", "depot/invoices.py", "tests/test_orders.py", "tests/test_invoices.py"]
        ),
        thought="Parcels has 2.9 million rows and takes two seconds, which is 0.7 microseconds a row. "
        "Orders, with 32 thousand, would take about 22 milliseconds, and that agrees with the log. So speed "
        "is no worry for years. The undefined order within a day does not depend on size, though, and is "
        "worth a look.",
    )
    a.turn(
        "Not for years: the largest is a ninetieth of parcels. But their pages have no fixed order within a "
        "day, so a row can show twice or never. Shall I fix that?",
        thought="The question was about speed, and the answer is no. The ties are a separate fault. It is "
        "cheap to fix, but it changes what the office sees, and I was only asked a question. I'll offer it.",
    )
    a.user("Yes, for all of them.")
    rest = [name for name in MODULES if name != "parcels"]
    a.turn(
        "I have not read three of them yet.",
        *(a.view(f"depot/{name}.py") for name in ["refunds", "pallets", "shifts"]),
        thought="Five modules remain, and I have seen two. The search showed the same clause in the others, "
        "but something else in them might rely on the present order, so I read before I edit.",
    )
    edits = [a.replace(f"depot/{name}.py", " DESC LIMIT", " DESC, id DESC LIMIT") for name in rest]
    test = """

def test_pages_of_one_day_do_not_overlap(db):
    ids = [orders.create(db, "north", 1, date(2025, 6, 2)).id for _ in range(60)]
    assert [order.id for number in (1, 2) for order in orders.page(db, number)] == ids[::-1]
"""
    a.turn(
        "The same tie-break in each, and a test.",
        *edits,
        a.append("tests/test_orders.py", test),
        a.pytest(),
        thought="Nothing depends on the old order. Ids only grow, so the higher id first keeps the promise "
        "of newest first. A test needs more than one page of rows on a single day: sixty will do.",
    )
    a.turn(
        "All six tables now page in a fixed order, and the tests pass. Migration 007 still has to be "
        "applied; it blocks writes while it builds, so run it outside a shift.",
        thought="Everything passes. What is left for the programmer is the migration, and building an index "
        "over three million rows holds the write lock for some seconds, which the floor would notice.",
    )
    return a.recording


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, nargs="?", default=Path("target/recordings"), help="(%(default)s)"
    )
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    for recording in [fix(), feature(), thinking()]:
        path = folder / f"{recording.name}.jsonl"
        write(path, recording.as_lines())
        print(path)


if __name__ == "__main__":
    main()
