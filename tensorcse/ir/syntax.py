"""The words of the text form, shared by the printer and the parser."""

import json
import re
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tensorcse.errors import InputError

KEYWORDS = frozenset(
    {"_", "bits", "const", "dataflow", "dialect", "func", "layout", "opaque", "return", "size"}
    | {"slot", "none", "true", "false", "inf", "nan"}
)
_WORD = re.compile(r"[A-Za-z_][\w.]*", re.ASCII)
_LABEL = re.compile(r"[\w./]+", re.ASCII)
_STRING = r'"(?:[^"\\\n]|\\.)*+"'
_TOKEN = re.compile(
    rf"""(?P<space>(?:\s|\#.*)++)
    |(?P<word>{_WORD.pattern})
    |(?P<label>[%@$](?:{_LABEL.pattern}|{_STRING}))
    |(?P<string>{_STRING})
    |(?P<number>\d+(?:\.\d*)?(?:e[-+]?\d+)?)
    |(?P<mark>>=|[-+*=,:?()\[\]{{}}])
    |(?P<other>.)""",
    re.ASCII | re.VERBOSE,
)


def quote(text: str) -> str:
    """Printable ASCII only, so that no name in a model can steer a terminal."""
    return json.dumps(text)


def word(name: str) -> str:
    """The name of an operator, attribute, dtype or size."""
    return name if _WORD.fullmatch(name) and name not in KEYWORDS else quote(name)


def label(sigil: str, name: str) -> str:
    """The name of a variable (%), function (@) or constant ($)."""
    return sigil + (name if _LABEL.fullmatch(name) else quote(name))


def pack(elements: Sequence[bool | int | float], dtype: str | None) -> bytes:
    """The data that a list of elements stands for."""
    with np.errstate(all="ignore"):
        return np.array(elements, dtype).tobytes()


class Token(NamedTuple):
    """`kind` is "word", "string", "number", "end", or a keyword, mark or sigil itself."""

    kind: str
    text: str
    line: int


def error(line: int, cause: str) -> InputError:
    return InputError(f"line {line}: {cause}")


def tokenize(source: str) -> list[Token]:
    tokens, line = [], 1
    for match in _TOKEN.finditer(source):
        kind, text = match.lastgroup or "", match.group()
        if kind == "space":
            line += text.count("\n")
            continue
        if kind == "other":
            raise error(line, "a string is not closed" if text == '"' else f"stray {quote(text)}")
        if kind == "label":
            kind, text = text[0], text[1:]
        elif kind == "mark" or text in KEYWORDS:
            kind = text
        if text.startswith('"'):
            try:
                text = json.loads(text)
            except ValueError:
                raise error(line, "a string has a bad escape or control character") from None
        tokens.append(Token(kind, text, line))
    return [*tokens, Token("end", "", line)]
