"""The moves that reorder and recompute. They come before any region."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tensorcse.ir.program import BOUNDARY, Atom
from tensorcse.plan.moves import Schedule
from tensorcse.plan.options import Features, Option, excess
from tensorcse.plan.runtime import Holding
from tensorcse.plan.schedule import solver
from tensorcse.plan.schedule.dag import Dag
from tensorcse.plan.state import Buffer, State

_CANDIDATES, _LONGEST_CHAIN, _MAX_RECOMPUTED_VALUES = 8, 48, 6


def schedules(state: State, target: float) -> Iterator[State]:
    """As it is; with more and more cheap values recomputed; and in a searched order.

    Recomputing a cheap value frees nothing by itself, but lets regions make their own pieces.
    """
    yield (current := state)
    for _ in range(_MAX_RECOMPUTED_VALUES):
        if (option := recomputation(current, target, cheap_only=True)) is None:
            break
        yield (current := option.take(current))
    if (option := search(state, target)).features.relief > 0:
        yield option.take(state)


def recomputation(state: State, target: float, *, cheap_only: bool) -> Option | None:
    """Give each user its own copy of the value that is held in vain for the most crowded slots."""
    crowded = np.concatenate([[0], np.cumsum(state.live > target)])

    def waste(buffer: Buffer) -> float:
        end = min(state.ends[buffer], len(state.slots) - 1)
        return float(buffer.nbytes * (crowded[end] - crowded[min(buffer.start + 1, end)]))

    kernels, sources = _kernels(state)
    for buffer in sorted(state.ends, key=waste, reverse=True)[:_CANDIDATES]:
        users = [slot for slot in kernels if buffer.start in sources[slot]]
        if not waste(buffer) or state.ends[buffer] == len(state.slots) or len(users) < 2:
            continue
        if chain := _chain(state, buffer, sources, cheap_only):
            order = [
                step
                for slot in kernels
                if slot != buffer.start
                and not (slot in chain and _only_feeds(slot, chain, sources))
                for step in ([*chain, slot] if slot in users else [slot])
            ]
            return _rescheduled(state, order, target)
    return None


def _only_feeds(slot: int, chain: list[int], sources: dict[int, list[int]]) -> bool:
    readers = [reader for reader, read in sources.items() if slot in read]
    return all(r in chain and (r == chain[-1] or _only_feeds(r, chain, sources)) for r in readers)


def _chain(
    state: State, buffer: Buffer, sources: dict[int, list[int]], cheap_only: bool
) -> list[int]:
    """The fewest kernels that make the buffer again from far less than its own size."""
    end = state.ends[buffer]

    def kept_longer(slot: int) -> int:
        buffers = state.buffers_of(state.binding(slot).defines())
        return sum(b.nbytes for b in buffers if state.ends[b] < end)

    chain: list[int] = []
    leaves, slot = set[int](), buffer.start
    while len(chain) < _LONGEST_CHAIN:
        binding = state.binding(slot)
        step = state.steps[binding]
        returned = any(len(state.slots) in state.users.get(var, ()) for var in binding.defines())
        if not step.repeatable or step.pinned or returned:
            break
        if cheap_only and state.problem.is_heavy(binding):
            break
        chain.append(slot)
        leaves = (leaves | set(sources[slot])) - set(chain)
        if 3 * sum(map(kept_longer, leaves)) <= buffer.nbytes:
            return sorted(chain)
        slot = max(sorted(leaves), key=kept_longer)
    return []


def made_again(state: State, wide: float) -> State:
    """The backward pass computes for itself each forward value of more than `wide` bytes."""
    kernels, sources = _kernels(state)
    boundary = next(slot for slot in kernels if state.binding(slot).op == BOUNDARY)
    if any(state.problem.dialect.is_barrier(state.binding(slot)) for slot in kernels):
        return state
    returned = set(sources[len(state.slots)])
    missing = {
        slot
        for slot in kernels
        if slot < boundary
        and slot not in returned
        and state.steps[state.binding(slot)].repeatable
        and _size(state, slot) > wide
    }
    order: list[int] = []
    for slot in kernels:
        chain: list[int] = []
        pending = [slot] if slot > boundary else []
        while pending:
            found = missing.intersection(sources[pending.pop()])
            missing -= found
            chain += found
            pending += found
        order += [*sorted(chain), slot]
    return _rescheduled(state, order, wide).take(state) if len(order) > len(kernels) else state


def _size(state: State, slot: int) -> int:
    buffers = state.buffers_of(state.binding(slot).defines())
    return sum(buffer.nbytes for buffer in buffers if buffer.start == slot)


def search(state: State, target: float, *, wide: float = math.inf) -> Option:
    """Reorder and recompute as far as a short search finds worthwhile.

    A value that regions could compute in pieces counts as no more than `wide` bytes.
    """
    kernels, sources = _kernels(state)
    dag, slots = _dag(state, kernels, sources, wide)
    effort = solver.THOROUGH if state.problem.is_training else solver.QUICK
    order = solver.search(dag, int(target), effort)
    return _rescheduled(
        state, [slot for node in order if (slot := slots[node]) is not None], target
    )


class _Node(NamedTuple):
    slot: int | None
    size: int
    cost: float
    inputs: list[int]
    workspace: int


def _dag(
    state: State, kernels: list[int], sources: dict[int, list[int]], wide: float
) -> tuple[Dag, list[int | None]]:
    """A node for each kernel, and its slot.

    Where only some of a kernel's results are returned, a node before it stands for those.
    """
    end, timing = len(state.slots), state.problem.timing
    barriers = any(state.problem.dialect.is_barrier(state.binding(slot)) for slot in kernels)
    returned = set(sources[end])
    number: dict[int, int] = {}
    nodes: list[_Node] = []
    kept, once, fixed = set[int](), set[int](), set[int]()
    for slot in kernels:
        step, nbytes = state.steps[state.binding(slot)], _size(state, slot)
        read = [number[source] for source in sources[slot]]
        own = [b for b in state.buffers_of(state.binding(slot).defines()) if b.start == slot]
        lasting = sum(buffer.nbytes for buffer in own if state.ends[buffer] == end)
        in_part = 0 < lasting < nbytes
        if in_part:
            kept.add(share := len(nodes))
            nodes.append(_Node(None, lasting, 0.0, [], 0))
            read, nbytes = [*read, share], nbytes - lasting
        stays = slot in returned and not in_part
        nbytes = int(min(nbytes, wide)) if step.repeatable and not stays else nbytes
        node = number[slot] = len(nodes)
        nodes.append(_Node(slot, nbytes, timing.seconds(step), read, step.usage.workspace))
        if stays:
            kept.add(node)
        if in_part or not step.repeatable:
            once.add(node)
        if step.pinned or barriers:
            fixed.add(node)
    slots, size, cost, inputs, workspace = zip(*nodes, strict=True) if nodes else [()] * 5
    sets = map(frozenset, (kept, once, fixed))
    return Dag(size, cost, inputs, workspace, *sets), list(slots)


def _rescheduled(state: State, order: list[int], target: float) -> Option:
    new = Schedule(tuple(state.steps[state.binding(slot)].label for slot in order)).apply(state)
    return leading_to(new, state, target)


def leading_to(new: State, old: State, target: float) -> Option:
    relief = excess(old.live, target) - excess(new.live, target)
    features = Features(new.extra_seconds - old.extra_seconds, relief, new.peak)
    return Option(features, lambda _: new)


def _kernels(state: State) -> tuple[list[int], dict[int, list[int]]]:
    """The slots that a schedule lists, and those that each reads; the results read as one more."""
    reach: dict[Atom, list[int]] = {}
    sources: dict[int, list[int]] = {}
    for slot in range(len(state.slots)):
        binding = state.binding(slot)
        step = state.steps[binding]
        read = list(dict.fromkeys(s for atom in binding.uses() for s in reach.get(atom, ())))
        holding = step.usage.holding
        if (
            holding is Holding.OWN
            or step.pinned
            or not step.repeatable
            or (holding is Holding.RESIDENT and read)
        ):
            sources[slot] = read
            read = [slot] if holding in (Holding.OWN, Holding.RESIDENT) else [slot, *read]
        reach.update(dict.fromkeys(binding.defines(), read))
    kernels = list(sources)
    sources[len(state.slots)] = list({s: 0 for atom in state.results for s in reach.get(atom, ())})
    return kernels, sources
