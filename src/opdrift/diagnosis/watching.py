"""Whether exposing the intermediate tensors changed the result."""

from typing import Literal

from opdrift.report import MAX_SQNR


class Watching:
    def __init__(self) -> None:
        self.sqnr_db: float | None = None
        """Of a plain run's outputs against the watched run's; None until one was compared."""

    def saw(self, sqnr_db: float) -> None:
        self.sqnr_db = sqnr_db if self.sqnr_db is None else min(sqnr_db, self.sqnr_db)

    @property
    def state(self) -> Literal["unchanged", "changed", "not-checked"]:
        if self.sqnr_db is None:
            return "not-checked"
        return "unchanged" if self.sqnr_db == MAX_SQNR else "changed"

    @property
    def notes(self) -> tuple[str, ...]:
        if self.state != "changed":
            return ()
        return (f"Exposing the intermediate tensors changed the result: a plain run agrees to {self.sqnr_db:.1f} dB.",)
