"""A user's pass as source text for a reproducer: imported from its module, or else copied out of the script."""

import ast
import builtins
import inspect
import linecache
import sys
import textwrap
from pathlib import Path
from typing import Any

from torch.export import ExportedProgram

from opdrift.engine.diagnose.passes import code_of, definition, functions_of
from opdrift.engine.graph import operators
from opdrift.engine.record.pickling import is_importable
from opdrift.engine.remedy.reproducer import Unwritable, literal


class Carrier:
    def __init__(self, program: str) -> None:
        """`program` is the script's expression for the program, for a pass that is made with it."""
        self._program = program
        self._statements: dict[str, None] = {}
        self._named: set[str] = set()

    @property
    def statements(self) -> str:
        """What has to stand before the expressions."""
        return "\n".join(self._statements)

    def expression(self, value: Any) -> str:
        if isinstance(value, ExportedProgram):
            return self._program
        if operators.is_operator(value) and type(value).__module__.startswith("executorch."):
            self._statements["from executorch.exir.dialects._ops import ops as exir_ops"] = None
            return f"exir_ops.edge.{value._op}"
        if operators.is_operator(value):
            return f"torch.ops.{value}"
        if isinstance(value, type) or inspect.isfunction(value):
            return self._code(value)
        if isinstance(value, dict):
            return "{" + ", ".join(f"{self.expression(k)}: {self.expression(v)}" for k, v in value.items()) + "}"
        if type(value) in (list, tuple, set, frozenset):
            items = f"[{', '.join(map(self.expression, value))}]"
            return items if isinstance(value, list) else f"{type(value).__name__}({items})"
        return self._instance(value) if callable(value) else literal(value, {})

    def _instance(self, value: Any) -> str:
        """Its class, called with the attributes that are named like the parameters."""
        given = []
        for name, parameter in inspect.signature(type(value)).parameters.items():
            kept = [getattr(value, each) for each in (name, f"_{name}") if hasattr(value, each)]
            if kept:
                given.append(f"{name}={self.expression(kept[0])}")
            elif parameter.default is parameter.empty and parameter.kind is parameter.POSITIONAL_OR_KEYWORD:
                raise Unwritable(f"the argument {name} of {type(value).__name__} is not known")
        return f"{self._code(type(value))}({', '.join(given)})"

    def _code(self, code: Any) -> str:
        name, module = code.__name__, sys.modules.get(code.__module__)
        if name in self._named:
            return str(name)
        self._named.add(name)
        if module and is_importable(module.__name__) and getattr(module, name, None) is code:
            top = sys.modules[module.__name__.partition(".")[0]]
            home = Path(next(iter(getattr(top, "__path__", ())), None) or str(top.__file__)).parent
            if home.name not in ("site-packages", "dist-packages"):
                self._statements[f"import sys; sys.path.insert(0, {str(home)!r})"] = None
            self._statements[f"from {module.__name__} import {name}"] = None
        elif found := definition(code):
            self._copy(*found, _surroundings(code))
        else:
            raise Unwritable(f"the source of {name} cannot be read")
        return str(name)

    def _copy(self, file: str, statement: ast.stmt, values: dict[str, Any]) -> None:
        """The statement, after whatever defines the names that it reads."""
        lines = linecache.getlines(file)
        names = [node for node in ast.walk(statement) if isinstance(node, ast.Name)]
        own = {node.id for node in names if isinstance(node.ctx, ast.Store)}
        own |= {node.arg for node in ast.walk(statement) if isinstance(node, ast.arg)}
        for name in dict.fromkeys(node.id for node in names):
            if name not in self._named and (name in values or not (name in own or hasattr(builtins, name))):
                self._define(name, file, ast.parse("".join(lines)), values)
        first = min(node.lineno for node in (statement, *getattr(statement, "decorator_list", ())))
        self._statements[textwrap.dedent("".join(lines[first - 1 : statement.end_lineno])).rstrip()] = None

    def _define(self, name: str, file: str, tree: ast.Module, values: dict[str, Any]) -> None:
        for node in ast.walk(tree):
            for alias in node.names if isinstance(node, ast.Import | ast.ImportFrom) else ():
                if name == (alias.asname or alias.name.partition(".")[0]):
                    self._named.add(name)
                    self._statements[ast.unparse(type(node)(**{**vars(node), "names": [alias]}))] = None
        if name in self._named:
            return
        # A value may have come from the script's arguments, so the statement that made it is the last resort.
        if name in values:
            if (text := self.expression(values[name])) != name:
                self._statements[f"{name} = {text}"] = None
            self._named.add(name)
            return
        self._named.add(name)
        for node in tree.body:
            targets = (target.id for target in getattr(node, "targets", ()) if isinstance(target, ast.Name))
            if name in (getattr(node, "name", None), *targets):
                self._copy(file, node, values)


def _surroundings(code: Any) -> dict[str, Any]:
    """The globals and enclosing variables that a class's methods, or a function, refer to."""
    found: dict[str, Any] = {}
    for function in functions_of(code):
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        found |= {**function.__globals__, **{name: cell.cell_contents for name, cell in cells}}
    return found


def carried(rewriter: Any, program: str) -> tuple[str, str]:
    """The statements that a pass needs, and the expression that makes it."""
    carrier = Carrier(program)
    expression = carrier.expression(code_of(rewriter) if inspect.isfunction(rewriter) else rewriter)
    return carrier.statements, expression
