"""Makes a slow simulator's watched calls ahead of their turn, side by side, while earlier ones are compared."""

import time
from collections.abc import Generator, Iterable, Mapping
from dataclasses import replace
from typing import Any

from opdrift.core.isolation import Died, mapped
from opdrift.engine.execute.executor import Session, Watching
from opdrift.engine.execute.trace import Trace
from opdrift.engine.graph.ir import Sample

_SLOW_SECONDS = 0.3
_MOST_BYTES = 200_000_000
"""Of the tensors of one call. Each fork holds them twice, and so does this process."""


class Prefetcher:
    def __init__(
        self, session: Session, calls: Iterable[tuple[int, Sample]], forks: int, shipped: Mapping[int, list[Any]]
    ) -> None:
        """Each of the calls starts from fresh state. `shipped` has the outputs that are known already."""
        self._session, self._calls, self._shipped = session, calls, shipped
        self._graph, reference = session.request.recording.lowered, session.request.recording.reference
        size = sum(spec.nbytes for name in reference.varying if (spec := reference.nodes[name].spec))
        self._forks = forks if size <= _MOST_BYTES and not session.request.recording.exported.written else 1
        self._results: Generator[tuple[Any, tuple[Trace, Watching] | Died], None, None] | None = None
        self.seconds = 0.0
        """What a call takes, as far as that is known."""

    def trace(self, index: int, sample: Sample, fresh: bool) -> Trace:
        """In the order of the calls."""
        session = self._session
        if self._results is None and self._forks > 1 and self.seconds > _SLOW_SECONDS:
            left = (call for call in self._calls if call[0] >= index)
            self._results = mapped(self._in_fork, left, self._forks, session.in_fork)
        session.request.progress("backend", f"running sample {index} on the backend")
        if self._results is None or isinstance(result := next(self._results)[1], Died):
            start, trace = time.monotonic(), self._made(index, sample)
            self.seconds = time.monotonic() - start
            return trace
        trace, watching = result
        if watching.sqnr_db is not None:
            session.watching.saw(watching.sqnr_db, watching.partition)
        session.made_elsewhere(sample)
        return replace(trace, lowered={**self._graph.constants, **trace.lowered})

    def close(self) -> None:
        if self._results:
            self._results.close()

    def _made(self, index: int, sample: Sample) -> Trace:
        if index not in self._shipped:
            return self._session.trace(index, sample, fresh=True)
        self._session.made_elsewhere(sample)
        return replace(self._session.watched(index, sample), shipped=self._shipped[index])

    def _in_fork(self, call: tuple[int, Sample]) -> tuple[Trace, Watching]:
        trace, constants = self._made(*call), self._graph.constants
        own = {name: value for name, value in trace.lowered.items() if value is not constants.get(name)}
        return replace(trace, lowered=own), self._session.watching
