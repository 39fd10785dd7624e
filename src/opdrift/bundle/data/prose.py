"""A language model's text: a file and the user's tokenizer become tokens."""

import contextlib
import io
import json
import os
from itertools import takewhile
from pathlib import Path
from typing import Any

from opdrift.core.errors import BadInput, one_line
from opdrift.core.job import Text

DEFAULT_TOKENS = 1024
MOST_TOKENS = 1_000_000
_FOR_SEARCH = 4096
_BYTES_FOR_TOKEN = 64
"""More than any text needs, so that only the beginning of a large file is read."""


def read(file: str | os.PathLike[str] | None, tokenizer: Any, most: int | None) -> Text | None:
    """`tokenizer` is a file, a folder or a model's name on Hugging Face, or else an object with `encode`."""
    if file is None or tokenizer is None:
        if (file, tokenizer, most) != (None, None, None):
            raise BadInput("Text needs both --text, a file of prose, and --tokenizer, the model's tokenizer.")
        return None
    if not isinstance(most := DEFAULT_TOKENS if most is None else most, int) or not 2 <= most <= MOST_TOKENS:
        raise BadInput(f"--max-tokens is {most!r}. Give a whole number from 2 to {MOST_TOKENS:,}.")
    try:
        with Path(file).open("rb") as stream:
            content = stream.read((most + _FOR_SEARCH) * _BYTES_FOR_TOKEN)
    except OSError as error:
        raise BadInput(f"{file}: cannot be read: {error.strerror}. Give --text a file of prose.") from None
    prose = io.StringIO(content.decode(json.detect_encoding(content), errors="replace"), newline=None).read()
    if "\0" in prose:
        raise BadInput(f"{file}: is not text. Give --text a file of prose, or give saved tokens to --inputs.")
    start, tokens = _tokens(prose.strip(), tokenizer)
    if len(tokens) < 2:
        raise BadInput(f"{file}: holds no text to predict. Give a few pages of the prose that the model will meet.")
    return Text(tuple(tokens[:most]), tuple(tokens[most : most + _FOR_SEARCH]), tuple(start))


def _tokens(prose: str, tokenizer: Any) -> tuple[list[int], list[int]]:
    """Those that the tokenizer puts before any text, and those of this one."""
    try:
        encode = _loaded(tokenizer) if isinstance(tokenizer, str | os.PathLike) else tokenizer.encode
        marks, tokens = (list(map(int, getattr(found, "ids", found))) for found in map(encode, ("", prose)))
    except Exception as error:  # these libraries raise plain `Exception`
        raise BadInput(
            f"{tokenizer if isinstance(tokenizer, str | os.PathLike) else 'tokenizer'}: cannot be used as a tokenizer "
            f"({one_line(error)}). Give a tokenizer.json or tokenizer.model, a folder with a tokenizer.json, or the "
            "model's name on Hugging Face."
        ) from None
    start = [mark for mark, _ in takewhile(lambda pair: pair[0] == pair[1], zip(marks, tokens, strict=False))]
    return start, tokens[len(start) : len(tokens) - len(marks) + len(start)]


def _loaded(name: str | os.PathLike[str]) -> Any:
    import tokenizers

    file = Path(name) / "tokenizer.json" if Path(name).is_dir() else Path(name)
    if file.suffix == ".model":
        import pytorch_tokenizers

        with contextlib.redirect_stdout(None):
            own = pytorch_tokenizers.get_tokenizer(str(file))
        return lambda prose: own.encode(prose, bos=True, eos=False)
    is_file = file.exists() or file.suffix == ".json"
    found = tokenizers.Tokenizer.from_file(str(file)) if is_file else tokenizers.Tokenizer.from_pretrained(str(name))
    found.no_truncation()
    found.no_padding()
    return found.encode
