"""The order in which ONNX Runtime runs the nodes of a file, and how to get a wanted one."""

from collections.abc import Sequence, Set

from tensorcse.ir.program import Atom, Binding


def run_order(written: Sequence[Binding], replaced: Set[Binding] = frozenset()) -> list[Binding]:
    """Depth first, back from the last nodes, and always to the highest-numbered input first.

    The `replaced` bindings become new nodes in a fusion, and so get the highest numbers.
    """
    numbered = sorted(written, key=replaced.__contains__)
    maker: dict[Atom, int] = {
        result: number for number, binding in enumerate(numbered) for result in binding.defines()
    }
    sources = [sorted({maker[a] for a in binding.uses() if a in maker}) for binding in numbered]
    read = {source for found in sources for source in found}
    stack = [number for number in range(len(numbered)) if number not in read]
    entered: set[int] = set()
    order = []
    while stack:
        number = stack.pop()
        if number < 0:
            order.append(numbered[~number])
        elif number not in entered:
            entered.add(number)
            stack.append(~number)
            stack += sources[number]
    return order


def file_order(wanted: Sequence[Binding]) -> list[Binding]:
    """A valid order to write nodes in, so that they run as near to `wanted` as a walk can get.

    The walk mirrors the inputs of each node, so a second walk restores them.
    """
    return run_order(wanted)
