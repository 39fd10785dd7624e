"""What all pages share: each is one file, with its styles and scripts embedded."""

import base64
import functools
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path

import jinja2
from markupsafe import Markup, escape

from opdrift.core import words

_HERE = Path(__file__).parent
_SHARED_SCRIPTS = ("dom", "table")


def fill(template: str, scripts: Sequence[str], library: str = "", /, **values: object) -> str:
    """`scripts` names the page's own .js files. `library` is code that runs before them."""
    own = "\n".join((_HERE / f"{name}.js").read_text(encoding="utf-8") for name in (*_SHARED_SCRIPTS, *scripts))
    embedded = [*filter(None, [library]), f'"use strict";\n{own}']
    page = _environment().get_template(template)
    return page.render(
        values,
        style=Markup((_HERE / "page.css").read_text(encoding="utf-8")),
        scripts=[Markup(script) for script in embedded],
        hashes=Markup(" ".join(map(_hash, embedded))),
    )


@functools.cache
def _environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(_HERE),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=_printable,
    )
    environment.filters["prose"] = _prose
    return environment


def _printable(value: object) -> object:
    return words.printable(value) if type(value) is str else value


def _prose(sentence: str) -> Markup:
    """A sentence with its `commands` set as code, and its terms explained under the pointer."""
    text = re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(words.printable(sentence))))
    terms = rf"\b({'|'.join(words.TERMS)})\b"
    return Markup(re.sub(terms, lambda term: f'<abbr title="{escape(words.TERMS[term[0]])}">{term[0]}</abbr>', text))


def _hash(script: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()}'"
