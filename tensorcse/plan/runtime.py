"""What the planner needs to know about the runtime that will run its result."""

import enum
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Set
from dataclasses import dataclass, field
from typing import NamedTuple

from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom, Binding, Function, Module
from tensorcse.ir.regions import Tiled
from tensorcse.ir.sample import Sample
from tensorcse.ir.sizes import Size


class Holding(enum.Enum):
    """Where a binding's results live."""

    OWN = enum.auto()
    """In storage of their own."""
    VIEW = enum.auto()
    """In the storage of `Usage.base`, which they keep alive."""
    FUSED = enum.auto()
    """Nowhere: the kernel of each user computes them, and so keeps all the operands alive."""
    RESIDENT = enum.auto()
    """Outside the budget: with the loaded weights, or on another device."""


class Usage(NamedTuple):
    """How one binding uses memory.

    Attributes:
        base: The index of the operand that a VIEW is a view of, or that an OWN result overwrites
            if this is the last use of its storage. None for an OWN result that never does.
        workspace: The bytes that the kernel needs while it runs.
    """

    holding: Holding = Holding.OWN
    base: int | None = None
    workspace: int = 0


@dataclass
class Planned:
    """A main function in the order in which it is to run.

    Attributes:
        usages: For every binding and every one in a region's body, at the whole size.
        recomputed: The bindings that repeat an earlier one, which the runtime must not merge.
        originals: For each of their results, and each value in a body, the one that it repeats.
        reserved: The bytes to allocate and free before anything else runs, in a way that keeps
            the allocator from planning ahead.
    """

    function: Function
    usages: Mapping[Binding, Usage]
    recomputed: Set[Binding] = frozenset()
    originals: Mapping[Atom, Atom] = field(default_factory=dict)
    reordered: bool = False
    reserved: int = 0


class Runtime(ABC):
    """One runtime on one device, serving one module."""

    name: str
    """As in the file name of its cost model."""
    copies_pieces = True
    """Whether slices are copies, and all pieces of a result exist while they are joined."""
    most_pieces = 256
    widest_piece = math.inf
    """The bytes above which its allocator is much slower."""
    merges_duplicates = False
    """Whether it merges operators that are spelled alike by itself."""

    def __init__(self, module: Module, device: str) -> None:
        self.module, self.device = module, device

    def order(self, function: Function) -> list[Binding]:
        """The order in which it runs a function that was not planned."""
        return function.bindings

    @abstractmethod
    def usages(self, function: Function, sample: Sample) -> dict[Binding, Usage]: ...

    @abstractmethod
    def working_memory(self, planned: Planned, sample: Sample) -> int:
        """The bytes that a measurement would show, the allocator's waste included."""

    @abstractmethod
    def lower(self, planned: Planned) -> Function:
        """An exportable function in which the runtime keeps the order, repeats and chunks."""

    def words(self, binding: Binding, sample: Sample) -> tuple[str, ...]:
        """For the cost model: the operator, and whatever makes it take another code path."""
        return (binding.op,)

    def unplanned_memory(self, function: Function, sample: Sample) -> int:
        ordered = Function(function.params, self.order(function), function.results)
        return self.working_memory(Planned(ordered, self.usages(ordered, sample)), sample)

    def reservations(self, working_memory: int) -> list[int]:
        """First allocations that may leave its allocator with less waste than it has now."""
        return []

    def may_repeat(self, binding: Binding) -> bool:
        """Whether it gives the same results when it is run again elsewhere, or in pieces."""
        return True

    def overwritable(self, region: Tiled) -> list[Atom]:
        """The inputs that it may store the output into, if nothing reads them later."""
        return []

    def most_trips(self, region: Tiled) -> int:
        return self.most_pieces

    def least_rows(self, length: Size) -> int:
        """In a piece of an axis of that length, counted in units of the region's alignment."""
        return 1

    def may_cut(self, binding: Binding, cut: Cut) -> bool:
        """Whether it can write a region's member whose results are cut like this."""
        return True

    def may_slice(self, atom: Atom) -> bool:
        """Whether a region may read it, or return it, piece by piece."""
        return True
