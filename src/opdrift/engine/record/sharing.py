"""Which values of a .pte are one piece of memory, and when a kernel last writes it."""

from collections import defaultdict
from typing import Any

from executorch.exir import schema

from opdrift.engine.record.data import Emitted, Recording

_VIEW = "executorch_prim::et_view"


class Sharing:
    def __init__(self, plan: Any, recording: Recording) -> None:
        self._base: dict[int, int] = {}
        calls = [instruction.instr_args for instruction in plan.chains[0].instructions]
        kernels = {position: call for position, call in enumerate(calls) if isinstance(call, schema.KernelCall)}
        names = {position: plan.operators[call.op_index].name for position, call in kernels.items()}
        in_place = {position for position, name in names.items() if name.endswith("_") and not name.endswith("__")}
        results = {call.args[-1] for position, call in kernels.items() if position not in in_place}
        # A view of a fixed shape has no instruction: it is only a value with the address of its base.
        nodes = (node for node in recording.lowered.calls if "view" in node.target and node.name in recording.emitted)
        views = {recording.emitted[node.name].value_index for node in nodes} - results - set(plan.inputs)
        latest: dict[tuple[int, int], int] = {}
        for index, value in enumerate(plan.values):
            if (place := getattr(value.val, "allocation_info", None)) is not None and 0 not in value.val.sizes:
                address = place.memory_id, place.memory_offset
                self._base[index] = latest[address] = latest.get(address, index) if index in views else index
        self._written: dict[int, int] = {}
        for position, call in kernels.items():
            if names[position] == _VIEW or position in in_place:
                self._base[call.args[-1]] = self.base(call.args[0])
            if names[position] != _VIEW:
                self._written[self.base(call.args[-1])] = position
        # The result of a branch stays in the memory of the body, which any later kernel may write.
        self._written |= {self.base(call.move_to): len(calls) for call in calls if isinstance(call, schema.MoveCall)}
        # A custom operator may write any argument. That value then has a second name.
        first: dict[int, int] = {}
        for at in sorted(recording.emitted.values(), key=lambda at: at.instructions):
            if first.setdefault(at.value_index, at.instructions) < at.instructions:
                base = self.base(at.value_index)
                self._written[base] = max(self._written.get(base, -1), at.instructions - 1)
        self._members = defaultdict(list)
        for index, base in self._base.items():
            self._members[base].append(index)

    def base(self, index: int) -> int:
        return self._base.get(index, index)

    def members(self, base: int) -> list[int]:
        """The values in this one's memory, itself included."""
        return self._members[base] or [base]

    def overwritten(self, value: Emitted) -> bool:
        """Whether a kernel may change it after it is ready, wherever it is planned."""
        return self._written.get(self.base(value.value_index), -1) >= value.instructions
