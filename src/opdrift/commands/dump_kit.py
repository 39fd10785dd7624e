"""`compile --dump_intermediate_outputs`: all that a device needs to dump its tensors."""

import argparse

from opdrift.errors import BadInput


def run(arguments: argparse.Namespace) -> int:
    raise BadInput(f"The target {arguments.target} cannot dump tensors on a device. Use `opdrift dump`.")
