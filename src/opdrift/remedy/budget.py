"""The time that a search may take."""

import time


class Budget:
    def __init__(self, seconds: float) -> None:
        self._end = time.monotonic() + seconds
        self.ran_out = False

    def allows_more(self) -> bool:
        """Whether to start another experiment. One that has started may finish."""
        self.ran_out = time.monotonic() >= self._end
        return not self.ran_out
