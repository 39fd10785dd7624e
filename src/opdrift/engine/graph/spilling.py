"""Moves tensors that wait for their comparison to disk, so that memory follows the largest segment and not their sum.

A spilled tensor is an ordinary one, mapped from a temporary file. `releasing` frees the pages that were read.
"""

import mmap
import os
import tempfile
import weakref
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeVar

import torch

from opdrift.engine.graph.ir import arranged, as_bytes

T = TypeVar("T")

_USUAL_BYTES = 400_000_000
_SMALLEST = 500_000
_FILE_BYTES = 256 << 20


class _File:
    def __init__(self, size: int) -> None:
        self.process, self.used = os.getpid(), 0
        self.stream = tempfile.TemporaryFile(prefix="opdrift-")  # noqa: SIM115
        self.stream.truncate(size)
        self.pages = mmap.mmap(self.stream.fileno(), size)


class SpillStore:
    def __init__(self) -> None:
        self.most_bytes = _USUAL_BYTES
        """Waiting tensors stay in memory up to this sum."""
        self._held: weakref.WeakKeyDictionary[Any, int] = weakref.WeakKeyDictionary()
        self._maps: weakref.WeakSet[mmap.mmap] = weakref.WeakSet()
        self._file: _File | None = None

    def limit(self, memory: int | None) -> None:
        self.most_bytes = min(_USUAL_BYTES, memory // 20) if memory else _USUAL_BYTES

    def kept(self, value: T) -> T:
        """The value, which no one may change from here on. It is on disk if enough others are waiting in memory."""
        tensor: Any = value
        if type(tensor) is not torch.Tensor or tensor.layout != torch.strided or tensor.nbytes < _SMALLEST:
            return value
        storage = tensor.untyped_storage()
        if storage in self._held or storage.nbytes() < tensor.nbytes:
            return value
        if sum(self._held.values()) + storage.nbytes() > self.most_bytes:
            with suppress(OSError):  # without room on disk, it stays in memory
                tensor = self._written(tensor)
                self._held[tensor.untyped_storage()] = 0
                return tensor  # type: ignore[no-any-return]
        self._held[storage] = storage.nbytes()
        return value

    def releasing(self, items: Iterable[T]) -> Iterator[T]:
        """The items. After the work on each, the spilled tensors that it has read leave memory again."""
        for item in items:
            yield item
            for pages in self._maps:
                pages.madvise(mmap.MADV_DONTNEED)

    def _written(self, tensor: torch.Tensor) -> torch.Tensor:
        file, order = self._file, tensor.dim_order()
        # A fork must not write where its parent will.
        if file is None or file.process != os.getpid() or file.used + tensor.nbytes > len(file.pages):
            file = self._file = _File(max(_FILE_BYTES, tensor.nbytes))
            self._maps.add(file.pages)
        start = file.stream.seek(file.used)
        # Written through the file, a full disk is an error. Through the map, it would end the process.
        file.stream.write(as_bytes(tensor.permute(order)).numpy().data)
        file.stream.flush()
        file.used += tensor.nbytes + -tensor.nbytes % mmap.PAGESIZE
        flat = torch.frombuffer(file.pages, dtype=tensor.dtype, count=tensor.numel(), offset=start)
        return arranged(flat, tensor.shape, order)


store = SpillStore()
