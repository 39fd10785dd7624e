"""Exported programs as .pt2 files."""

import io
from pathlib import Path
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.utils import _pytree as pytree

from opdrift.errors import BadInput, one_line
from opdrift.recording.labelling import with_plain_weights

UNSAVABLE = (RuntimeError, ValueError, TypeError, NotImplementedError)
"""What `archived` raises for a program that torch cannot save."""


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
    return with_plain_weights(program)


def archived(program: ExportedProgram) -> bytes:
    """The program as a .pt2 that loads without the model's own classes."""
    buffer, signature, example = io.BytesIO(), program.module_call_graph[0].signature, program.example_inputs
    assert signature is not None
    own = dict(vars(signature))
    try:
        if not _is_plain(signature.in_spec):
            program._example_inputs = (tuple(pytree.tree_leaves(example)), {})
            signature.in_spec, signature.forward_arg_names = pytree.tree_structure(program.example_inputs), None
        if not _is_plain(signature.out_spec):
            signature.out_spec = pytree.tree_structure((0,) * signature.out_spec.num_leaves)
        torch.export.save(program, buffer)
    finally:
        vars(signature).update(own)
        program._example_inputs = example
    return buffer.getvalue()


def _is_plain(spec: Any) -> bool:
    return spec.type in (None, tuple, list, dict) and all(map(_is_plain, spec.children()))
