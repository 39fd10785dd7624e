"""Takes a sweep from its plan to its table. Each result is on disk as soon as it is known."""

from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Protocol

from opdrift import bundle, staging
from opdrift.errors import BadInput
from opdrift.render import sweep_page
from opdrift.sweeping import cells, table
from opdrift.sweeping.cells import ATTEMPTS, Cell, Lost
from opdrift.sweeping.needs import Needs
from opdrift.sweeping.table import Row

Plan = Sequence[tuple[Row, Cell | None]]
"""Each row of the table, with its cell unless the target lacks the precision."""


class Place(Protocol):
    """Where cells are checked."""

    @property
    def slots(self) -> int: ...

    @property
    def installations(self) -> Collection[str]: ...

    def check(self, cell: Cell, folder: Path) -> None:
        """Make the empty folder the cell's bundle. Raises `BadInput` or `Lost`."""

    def close(self) -> None:
        """End all checks."""


def sweep(plan: Plan, place: Place, out: Path, fresh: bool, told: Callable[[Row, int, int], None]) -> list[Row]:
    """`told` hears of each new result, with its number and the number to be run."""
    rows, needs = [row for row, _ in plan], Needs(out)
    waiting: dict[int, tuple[Row, Cell]] = {}
    for index, (row, planned) in enumerate(plan):
        if planned is not None:
            cell = needs.completed(planned)
            if not fresh and (report := cells.kept(cell, out / cell.bundle, place.installations)):
                rows[index] = replace(row.filled(report, cell.bundle), reused=True)
            else:
                waiting[index] = row, cell
    _publish(rows, out)
    with closing(_results(waiting, place, out)) as results:
        for number, (index, row) in enumerate(results, 1):
            rows[index] = row
            _publish(rows, out)
            told(row, number, len(waiting))
    return rows


def _results(waiting: dict[int, tuple[Row, Cell]], place: Place, out: Path) -> Generator[tuple[int, Row], None, None]:
    # A worker stays warm as long as the target needs no other environment.
    order = sorted(waiting, key=lambda index: waiting[index][0].target)
    if min(place.slots, len(order)) <= 1:
        yield from ((index, _checked(*waiting[index], place, out)) for index in order)
        return
    with ThreadPoolExecutor(place.slots) as threads:
        try:
            futures = {threads.submit(_checked, *waiting[index], place, out): index for index in order}
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            place.close()


def _checked(row: Row, cell: Cell, place: Place, out: Path) -> Row:
    for attempt in range(1, ATTEMPTS + 1):
        row = replace(row, attempts=attempt)
        try:
            with staging.staged(out / cell.bundle) as folder:
                place.check(cell, folder)
                report = bundle.load(folder)
                if cells.was_killed(report) and attempt < ATTEMPTS:
                    raise Lost("its worker was killed")
        except BadInput as error:
            return replace(row, verdict="refused", message=str(error))
        except Lost as error:
            reason = str(error)
        else:
            return row.filled(report, cell.bundle)
    return replace(row, verdict="error", message=f"No result in {ATTEMPTS} attempts: {reason}.")


def _publish(rows: Sequence[Row], out: Path) -> None:
    table.write(out, table.TABLE, table.encode(rows))
    table.write(out, table.PAGE, sweep_page.encode(rows))
