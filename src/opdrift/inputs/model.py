"""Loads the user's model file and exports it."""

import copy
import io
import sys
import traceback
import types
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift.errors import BadInput, one_line
from opdrift.hooks import HookMoved
from opdrift.lowering import state_keeper
from opdrift.recording import sites


@dataclass(frozen=True)
class Eager:
    """A module with its example inputs."""

    name: str
    """What messages call it."""
    module: torch.nn.Module
    args: tuple[Any, ...]

    def halved(self) -> "Eager":
        args = pytree.tree_map_only(torch.Tensor, lambda t: t.half() if t.is_floating_point() else t, self.args)
        return Eager(f"{self.name} after .half()", copy.deepcopy(self.module).half(), args)

    def call(self, args: tuple[Any, ...], what: str) -> Any:
        """The module's result. Its buffers are left as they were."""
        buffers = dict(self.module.named_buffers())
        reset = state_keeper(buffers)
        try:
            with torch.no_grad():
                return pytree.tree_map_only(torch.Tensor, torch.clone, self.module(*args))
        except (Exception, SystemExit) as error:
            raise BadInput(
                f"{self.name}: the model raises on {what}: {_located(error)} Fix it in PyTorch first."
            ) from None
        finally:
            reset()
            for name, buffer in buffers.items():
                owner, _, attribute = name.rpartition(".")
                setattr(self.module.get_submodule(owner), attribute, buffer)

    def export(self) -> ExportedProgram:
        # With gradients on, ExecuTorch cannot emit a buffer that is updated from a parameter.
        with torch.no_grad(), ExitStack() as hooks:
            with suppress(HookMoved):  # the recorder reports it
                hooks.enter_context(sites.whole_stacks())
            return torch.export.export(self.module, self.args)


def eager(name: str, module: object, inputs: object) -> Eager:
    """The module and inputs, once they are known to run."""
    if not isinstance(module, torch.nn.Module):
        raise BadInput(f"{name}: the model is {module!r:.60}, not a torch.nn.Module. Give an instance, like `Net()`.")
    args = (inputs,) if isinstance(inputs, torch.Tensor) else inputs
    if not isinstance(args, tuple | list):
        raise BadInput(
            f"{name}: the example inputs are a {type(inputs).__name__}. Give a tuple of forward's arguments."
        )
    model = Eager(name, module, tuple(args))
    model.call(pytree.tree_map_only(torch.Tensor, torch.clone, model.args), "its example inputs")
    return model


@contextmanager
def from_script(path: Path, example: object = None) -> Iterator[Eager]:
    """Run a model file. Afterwards its neighbours are forgotten, since the next model's may share their names."""
    folder, known, search_path = path.resolve().parent, set(sys.modules), list(sys.path)
    script = types.ModuleType("opdrift_model")
    script.__file__ = str(path.resolve())
    sys.modules[script.__name__] = script
    sys.path.insert(0, str(folder))
    try:
        try:
            exec(compile(path.read_bytes(), script.__file__, "exec"), vars(script))
        except (Exception, SystemExit) as error:
            raise BadInput(f"{path}: cannot be run: {_located(error)} Check that `python {path}` works.") from None
        if example is not None:
            vars(script)["ModelInputs"] = example
        for name in ("ModelUnderTest", "ModelInputs"):
            if not hasattr(script, name):
                raise BadInput(
                    f"{path}: defines no {name}. A model file sets `ModelUnderTest = Net().eval()` and "
                    "`ModelInputs = (example,)` at its top level."
                )
        yield eager(str(path), script.ModelUnderTest, script.ModelInputs)
    finally:
        sys.path[:] = search_path
        for name in set(sys.modules) - known:
            top = name.partition(".")[0]
            if top not in known and ((folder / top).is_dir() or (folder / f"{top}.py").exists()):
                del sys.modules[name]
        sys.modules.pop(script.__name__, None)


def from_archive(path: Path) -> ExportedProgram:
    try:
        program = torch.export.load(io.BytesIO(path.read_bytes()))
    except Exception as error:
        raise BadInput(
            f"{path}: torch.export.load cannot open it ({one_line(error)}). "
            "Save it again with torch.export.save, or give a .py file that also registers any custom operators."
        ) from None
    if program.example_inputs is None:
        raise BadInput(f"{path}: holds no example inputs. Save the result of torch.export.export as it is.")
    return program


def archived(program: ExportedProgram) -> bytes:
    buffer = io.BytesIO()
    torch.export.save(program, buffer)
    return buffer.getvalue()


def _located(error: BaseException) -> str:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if sites.is_users(frame.filename)]
    where = f" ({Path(frames[-1].filename).name}:{frames[-1].lineno})" if frames else ""
    return f"{one_line(error).rstrip('.')}{where}."
