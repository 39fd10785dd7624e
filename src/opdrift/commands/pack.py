"""`opdrift pack`."""

import argparse
from pathlib import Path

from opdrift import bundle
from opdrift.bundle import redaction
from opdrift.core.words import counted, printable, size
from opdrift.driver import packing


def describe(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("bundle", type=Path, metavar="BUNDLE", help="a bundle's folder or zip")
    parser.add_argument(
        "--out", type=Path, metavar="ZIP", help="the zip to write (default: BUNDLE.zip, or BUNDLE-redacted.zip)"
    )
    parser.add_argument(
        "--redact", action="store_true", help="leave out weights, samples, source text, messages and folders"
    )


def run(arguments: argparse.Namespace) -> int:
    """Zip a bundle for a bug report, if need be without the model and its data."""
    path = bundle.Bundle(arguments.bundle).path
    out = arguments.out or packing.beside(path, "-redacted" if arguments.redact else "")
    sizes = packing.pack(path, out, arguments.redact)
    print(printable(f"Wrote {out}: {counted(len(sizes), 'file')}, {size(out.stat().st_size)}."))
    if arguments.redact:
        print("It holds no weights, samples, tensors, source text, messages, logs or folder names. What remains:")
        for name, count in sizes.items():
            print(f"  {name}  ({size(count)})")
        print("These files tell:", *(f"  - {item}" for item in redaction.REMAINS), sep="\n")
    elif redaction.NOTE not in bundle.load(out).notes:
        print("It holds the model's weights, your data and source text. --redact leaves them out.")
    return 0
