"""Takes a sweep from its plan to its table. Each result is on disk as soon as it is known."""

from collections.abc import Callable, Collection, Generator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

from opdrift import bundle
from opdrift.bundle import staging, sweep_folder
from opdrift.bundle.sweep_folder import Row
from opdrift.core import reads
from opdrift.core.errors import BadInput
from opdrift.driver.sweep import cells
from opdrift.driver.sweep.cells import ATTEMPTS, Cell, Lost
from opdrift.driver.sweep.needs import Needs
from opdrift.render import sweep_table

Plan = Sequence[tuple[Row, Cell | None]]
"""Each row of the table, with its cell unless the target lacks the precision."""


class Machines(Protocol):
    """Where cells are checked."""

    @property
    def slots(self) -> int:
        """How many calls keep them busy now."""

    @property
    def queue(self) -> int:
        """How many calls may be under way, running or waiting."""

    @property
    def installations(self) -> Collection[str]: ...

    def unchanged(self, marks: reads.Marks) -> bool:
        """Whether these files are there as they were."""

    def check(self, cell: Cell, folder: Path) -> None:
        """Make the empty folder the cell's bundle. Raises `BadInput` or `Lost`."""

    def call(self, function: Callable[..., Any], *arguments: object) -> Any:
        """`function(*arguments, progress)` in a lane. Raises `BadInput` or `Lost`."""

    def close(self) -> None:
        """End all checks."""


def sweep(
    plan: Plan, rows: list[Row], machines: Machines, out: Path, fresh: bool, told: Callable[[Row, int, int], None]
) -> None:
    """Fill in the plan's `rows`. `told` hears of each new result, with its number and the number to be run."""
    needs, waiting = Needs(out), dict[int, tuple[Row, Cell]]()
    for index, (row, planned) in enumerate(plan):
        if planned is not None:
            cell = needs.completed(planned)
            if not fresh and (
                report := cells.kept(cell, out / cell.bundle, machines.installations, machines.unchanged)
            ):
                rows[index] = replace(row.filled(report, cell.bundle), reused=True)
            else:
                waiting[index] = row, cell
    _publish(rows, out)
    with closing(_results(waiting, machines, out)) as results:
        for number, (index, row) in enumerate(results, 1):
            rows[index] = row
            _publish(rows, out)
            told(row, number, len(waiting))


def _results(
    waiting: dict[int, tuple[Row, Cell]], machines: Machines, out: Path
) -> Generator[tuple[int, Row], None, None]:
    # A worker stays warm as long as the target needs no other environment.
    order = sorted(waiting, key=lambda index: waiting[index][0].target)
    if min(machines.queue, len(order)) <= 1:
        yield from ((index, _checked(*waiting[index], machines, out)) for index in order)
        return
    with ThreadPoolExecutor(machines.queue) as threads:
        try:
            futures = {threads.submit(_checked, *waiting[index], machines, out): index for index in order}
            yield from ((futures[future], future.result()) for future in as_completed(futures))
        finally:
            threads.shutdown(wait=False, cancel_futures=True)
            machines.close()


def _checked(row: Row, cell: Cell, machines: Machines, out: Path) -> Row:
    for attempt in range(1, ATTEMPTS + 1):
        row = replace(row, attempts=attempt)
        try:
            with staging.staged(out / cell.bundle) as folder:
                machines.check(cell, folder)
                report = bundle.load(folder)
                if report.killed and attempt < ATTEMPTS:
                    raise Lost("its worker was killed")
        except BadInput as error:
            return replace(row, verdict="refused", message=str(error))
        except Lost as error:
            reason = str(error)
        else:
            return row.filled(report, cell.bundle)
    return replace(row, verdict="error", message=f"No result in {ATTEMPTS} attempts: {reason}.")


def _publish(rows: Sequence[Row], out: Path) -> None:
    sweep_folder.write(out, sweep_folder.TABLE, sweep_folder.encode(rows))
    sweep_folder.write(out, sweep_folder.PAGE, sweep_table.page(rows))
