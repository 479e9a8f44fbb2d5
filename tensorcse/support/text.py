"""Values as text for people."""

from collections.abc import Iterable, Mapping, Sequence

_MAX_SHAPES_SHOWN = 4


def printable(text: str) -> str:
    """Escape what a terminal would obey, since a model chooses its own names."""
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)


def show_bytes(count: int) -> str:
    for power, unit in ((30, "GiB"), (20, "MiB"), (10, "KiB")):
        if count >> power:
            return f"{count / 2**power:.1f} {unit}"
    return f"{count} B"


def show_shape(shape: Sequence[object]) -> str:
    return f"[{','.join(map(str, shape))}]"


def show_shapes(shapes: Mapping[str, Sequence[int]]) -> str:
    shown = [f"{name} {show_shape(shape)}" for name, shape in shapes.items()]
    if len(shown) > _MAX_SHAPES_SHOWN:
        shown[_MAX_SHAPES_SHOWN - 1 :] = [f"and {len(shown) - _MAX_SHAPES_SHOWN + 1} more"]
    return ", ".join(shown) or "no inputs"


def listed(names: Iterable[str], limit: int = 8) -> str:
    quoted = [repr(name) for name in names]
    more = f" and {len(quoted) - limit} more" if len(quoted) > limit else ""
    return (", ".join(quoted[:limit]) or "none") + more


def one_line(error: BaseException, limit: int = 300) -> str:
    """Another library's message, cut to fit into one of ours."""
    text = " ".join(str(error).split())
    return text if len(text) <= limit else f"{text[:limit]}..."
