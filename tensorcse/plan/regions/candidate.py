"""A region that has been found in a program, and the operator that it becomes."""

from dataclasses import dataclass, replace
from functools import cached_property

from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom, Binding, Body, Function, Var
from tensorcse.ir.regions import BODY, CHUNKED, CoverageError, Region, Tiling
from tensorcse.plan.regions.slicing import Slicing


@dataclass(eq=False)
class Candidate:
    """It names the program's own bindings, since few of those that are weighed are ever taken.

    Attributes:
        members: In the order in which they run.
        slots: Of each member.
        seed: The value from which it was grown, cut along `axis`.
        cuts: Of the members' results, but for sums.
        tail: The others between its members that read its results, and so have to wait for it.
    """

    members: dict[Binding, Slicing]
    slots: list[int]
    seed: Var
    axis: int
    cuts: dict[Atom, Cut]
    inputs: list[tuple[Atom, Cut | None]]
    outputs: list[tuple[Var, Cut | None]]
    tail: list[Binding]
    tiling: Tiling

    def in_pieces_of(self, rows: int) -> Candidate:
        return replace(self, tiling=self.tiling._replace(piece=rows))

    @cached_property
    def outlined(self) -> tuple[Region, dict[Atom, Atom]]:
        """The operator, and for each value of its body the one that it stands for."""
        given = [(atom, cut) for atom, cut in self.inputs if cut or isinstance(atom, Var)]
        values = {(atom, cut): Var(atom.type, atom.name, atom.origin, cut) for atom, cut in given}
        params, bindings = list(values.values()), []
        for member, slicing in self.members.items():
            pairs = zip(member.operands, slicing.operands, strict=True)
            operands = tuple(atom and values.get((atom, cut), atom) for atom, cut in pairs)
            for var, cut in zip(member.defines(), slicing.results, strict=True):
                values[var, cut] = Var(var.type, var.name, var.origin, cut)
            results = [var and values[var, self.cuts.get(var)] for var in member.results]
            bindings.append(replace(member, operands=operands, results=results))
        body = Function(params, bindings, [values[pair] for pair in self.outputs])
        region = Region(
            CHUNKED,
            tuple(atom for atom, _ in given),
            [var for var, _ in self.outputs],
            self.tiling._asdict(),
            [Body(BODY, body, ())],
        )
        if fault := region.fault():
            raise CoverageError(f"the region around {self.seed.name!r} {fault}")
        return region, {inner: atom for (atom, _), inner in values.items()}
