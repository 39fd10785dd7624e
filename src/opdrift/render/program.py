"""What a .pte holds, in a terminal."""

from collections import Counter
from collections.abc import Iterable, Iterator

from rich.text import Text

from opdrift.core.board import Port, PteContents, Side
from opdrift.core.words import counted, size
from opdrift.render.terminal import line


def lines(name: str, program: PteContents) -> Iterator[Text]:
    yield line((name, "bold"), f"  {size(program.size_bytes)}, {counted(len(program.methods), 'method')}")
    for method in program.methods:
        yield line()
        yield line((method.name, "bold"))
        yield from ports("input", method.inputs)
        yield from ports("output", method.outputs)
        for backend, count in Counter(method.backends).items():
            missing = "; this machine's runtime lacks it" * (backend in program.missing_backends)
            yield _row("backend", f"{backend}, {counted(count, 'delegate')}{missing}")
        if not method.backends:
            yield _row("backend", "none")
        yield _row("on the CPU", ", ".join(method.cpu_operators) or "nothing")
        if method.external_data:
            yield _row("weights", "in a separate .ptd file")
    if program.constants:
        yield line()
        yield line(("Constant methods", "bold"))
    for constant, values in program.constants.items():
        yield line(f"   {constant} = {', '.join(map(str, values))}")


def ports(side: Side, listed: Iterable[Port]) -> Iterator[Text]:
    return (_row(f"{side} {number}", _port(port)) for number, port in enumerate(listed))


def _row(label: str, text: str) -> Text:
    return line("   ", (f"{label:<12}", "cyan"), text)


def _port(port: Port) -> str:
    if port.shape is None:
        return f"{port}, not a tensor"
    grid = "" if port.scale is None else f", scale {port.scale:.9g}, zero point {port.zero_point}"
    return f"{port}, {port.layout}{grid}"
