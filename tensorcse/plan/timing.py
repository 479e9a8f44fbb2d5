"""The kernels that a planned program runs, and the time that the cost model gives them."""

from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import repeat
from typing import TYPE_CHECKING

from tensorcse.cost.kernels import LOOKUP, Kernel, Runs, Tensor
from tensorcse.ir.axes import Cut
from tensorcse.ir.program import Atom, Binding, Var
from tensorcse.ir.regions import Tiling
from tensorcse.plan.regions.candidate import Candidate
from tensorcse.plan.regions.slicing import making
from tensorcse.plan.runtime import Holding

if TYPE_CHECKING:
    from tensorcse.plan.problem import Problem, Step
    from tensorcse.plan.state import State

_Cuts = Sequence[Cut | None]

_MOST_FUSED = 64
_CALL, _VIEW, _LOOP, _TRIP = (Kernel((word,)) for word in ("call", "view", "loop", "trip"))


class Timing:
    """Layers repeat, so kernels are numbered and each distinct one is priced once."""

    def __init__(self, problem: Problem) -> None:
        self._problem, self._sample = problem, problem.sample
        self._inlined: dict[Atom | None, Binding] = {}
        made: set[Atom] = set()
        for binding, step in problem.steps.items():
            holding, base, _ = step.usage
            if holding is Holding.FUSED or (
                holding is Holding.VIEW and binding.operands[base or 0] in self._inlined
            ):
                self._inlined.update(dict.fromkeys(binding.defines(), binding))
            made.update(binding.defines())
        given = {atom for binding in problem.steps for atom in binding.uses()} - made
        self._resident = sum(map(self._sample.nbytes, given))
        self._numbers: dict[Kernel, int] = {}
        self._kernels: list[Kernel] = []
        self._known: dict[tuple[object, ...], int] = {}
        self._prices: dict[tuple[float, int], dict[int, float]] = {}

    @cached_property
    def _whole(self) -> dict[Binding, float]:
        runs = {binding: self._whole_runs(binding) for binding in self._problem.steps}
        kernels = list({kernel: 0 for each in runs.values() for kernel, _ in each})
        prices = dict(zip(kernels, self._problem.cost.seconds(kernels).tolist(), strict=True))
        return {b: sum(prices[kernel] * n for kernel, n in each) for b, each in runs.items()}

    @cached_property
    def unplanned(self) -> float:
        return sum(self._whole.values()) + self._price([self._number(_CALL)])

    def seconds(self, step: Step) -> float:
        return self._whole.get(step.binding, 0.0)

    def chunking(self, state: State, region: Candidate) -> float:
        """The time that a region takes beyond running whole. Caches can make it negative."""
        once, each = self._region_kernels(state, region)
        whole = sum(self._whole[state.steps[member].binding] for member in region.members)
        trips = region.tiling.trips
        return (
            self._price(once) + trips * self._price(each, _mean_share(region.tiling), trips) - whole
        )

    def in_place(self, state: State, binding: Binding) -> float:
        """Of a binding in that state, which may be a region."""
        if (region := state.steps[binding].region) is None:
            return self.seconds(state.steps[binding])
        whole = sum(self.seconds(state.steps[member]) for member in region.members)
        return whole + self.chunking(state, region)

    def reserving(self, nbytes: int) -> float:
        return self._price([self._number(_reservation(nbytes))])

    def runs(self, state: State) -> Runs:
        """What `unplanned` plus the state's extra time is the price of."""
        runs: Runs = [(_CALL, 1)]
        if state.reserved:
            runs.append((_reservation(state.reserved), 1))
        for binding in filter(None, state.slots):
            if (region := state.steps[binding].region) is None:
                runs += self._whole_runs(state.steps[binding].binding)
                continue
            once, each = self._region_kernels(state, region)
            share, trips = _mean_share(region.tiling), region.tiling.trips
            runs += [(self._kernels[number], 1) for number in once]
            runs += [(self._kernels[number].piece(share, trips), trips) for number in each]
        return runs

    def _whole_runs(self, binding: Binding) -> Runs:
        """A branch counts for its share, and a loop's body once."""
        runs: Runs = [(self._kernels[number], 1) for number in self._launches(binding, None)]
        for body in binding.bodies:
            inner = self._problem.within(body.function)
            share = 1 / len(binding.bodies)
            runs += [(k, n * share) for b in inner.steps for k, n in inner.timing._whole_runs(b)]
        return runs

    def _region_kernels(self, state: State, region: Candidate) -> tuple[list[int], list[int]]:
        """Those that run once, and those that run for each piece."""
        once, each = [self._number(_LOOP)], [self._number(_TRIP)]
        for member, slicing in region.members.items():
            binding, cut = state.steps[member].binding, slicing.results[0]
            if slicing.sums and state.steps[member].usage.holding is Holding.OWN:
                each.append(self._launch(binding, cut, slicing.operands))
            else:
                each += self._launches(binding, cut)
        for atom, cut in region.inputs:
            if state.holding(atom) is Holding.FUSED and (producer := state.producer(atom)):
                once.append(self._launch(state.steps[producer].binding, None))  # after all
            if cut is not None and self._problem.runtime.copies_pieces:
                each.append(self._copy("slice", atom, cut.axis))
        for var, cut in region.outputs:
            if cut is not None:
                each.append(self._copy("store", var, cut.axis))
            else:
                total = self._tensor([var], None, None)
                each.append(self._number(Kernel(("add",), 0, total, (total, total))))
        return once, each

    def _launches(self, binding: Binding, cut: Cut | None) -> Sequence[int]:
        holding = self._problem.steps[binding].usage.holding
        if holding is Holding.OWN:
            return (self._launch(binding, cut),)
        return (self._number(_VIEW),) if holding is Holding.VIEW else ()

    def _launch(self, binding: Binding, cut: Cut | None, operands: _Cuts = ()) -> int:
        key = binding, id(cut), *map(id, operands)
        if key not in self._known:
            self._known[key] = self._number(self._kernel(binding, cut, operands))
        return self._known[key]

    def _copy(self, word: str, atom: Atom, axis: int) -> int:
        """The whole tensor stands as the operand's shape, so that short runs show."""
        key = word, atom, axis
        if key not in self._known:
            piece = Tensor(self._sample.shape(atom), self._sample.nbytes(atom), axis)
            ragged = (*piece.shape[:axis], 2 * piece.shape[axis], *piece.shape[axis + 1 :])
            self._known[key] = self._number(
                Kernel((word,), 0, piece, (piece._replace(shape=ragged),), piece.nbytes)
            )
        return self._known[key]

    def _kernel(self, binding: Binding, cut: Cut | None, given: _Cuts) -> Kernel:
        """With all that is fused into it. Its operands' cuts follow from `cut`, unless `given`."""
        problem, sample = self._problem, self._sample
        members: list[tuple[float, Sequence[str]]] = []
        operands: dict[Atom, Tensor] = {}
        pending, seen = [(binding, cut)], {binding}
        while pending:
            member, own = pending.pop()
            step, words = problem.steps[member], problem.runtime.words(member, sample)
            if step.usage.holding is not Holding.VIEW:
                members.append((problem.dialect.flops(member, sample.shape), words))
            most = sum(map(sample.nbytes, member.defines())) if LOOKUP in words else None
            through = own and making(problem, step, own)
            cuts = (member is binding and given) or (through.operands if through else repeat(None))
            for atom, inner in zip(member.operands, cuts, strict=False):
                if (producer := self._inlined.get(atom)) and len(seen) < _MOST_FUSED:
                    if producer not in seen:
                        pending.append((producer, inner))
                    seen.add(producer)
                elif atom is not None:
                    operands[atom] = self._tensor([atom], inner, most)
        _, main = max(members, key=lambda member: member[0])
        fused = sorted({f"+{words[0]}" for _, words in members if words is not main})
        results = binding.defines() or [Var()]
        dtypes = {f"from {atom.type.dtype}" for atom in operands if atom.type.contents is None}
        dtypes.add(f"to {results[0].type.dtype}")
        return Kernel(
            (*main, *fused, *sorted(word for word in dtypes if not word.endswith("float32"))),
            sum(flops for flops, _ in members),
            self._tensor(results, cut, None),
            tuple(sorted(operands.values(), key=lambda tensor: -tensor.nbytes)),
            problem.steps[binding].usage.workspace,
            self._resident,
        )

    def _tensor(self, atoms: Sequence[Atom], cut: Cut | None, most: int | None) -> Tensor:
        nbytes = sum(map(self._sample.nbytes, atoms))
        nbytes = nbytes if most is None else min(nbytes, most)
        return Tensor(self._sample.shape(atoms[0]), nbytes, cut and cut.axis)

    def _number(self, kernel: Kernel) -> int:
        if (number := self._numbers.setdefault(kernel, len(self._kernels))) == len(self._kernels):
            self._kernels.append(kernel)
        return number

    def _price(self, numbers: Iterable[int], share: float = 1.0, trips: int = 1) -> float:
        prices = self._prices.setdefault((share, trips), {})
        if missing := list(set(numbers) - prices.keys()):
            kernels = [self._kernels[number].piece(share, trips) for number in missing]
            prices.update(zip(missing, self._problem.cost.seconds(kernels).tolist(), strict=True))
        return sum(map(prices.__getitem__, numbers))


def _mean_share(tiling: Tiling) -> float:
    return min(1.0, (1 + 2 * tiling.halo * (tiling.trips - 1) / tiling.length) / tiling.trips)


def _reservation(nbytes: int) -> Kernel:
    return Kernel(("reserve",), result=Tensor((nbytes,), nbytes))
