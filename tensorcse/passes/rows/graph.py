"""A function as the search for wasted rows sees it, and what it needs to know of the target."""

from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from itertools import accumulate

from tensorcse.ir.dialect import Permit
from tensorcse.ir.program import Atom, Binding, Function, Module
from tensorcse.ir.rows import Place
from tensorcse.ir.sample import Sample
from tensorcse.ir.storage import Storages
from tensorcse.passes.rows.demands import Demand, Member
from tensorcse.passes.rows.writer import Writer


class Setting(ABC):
    """The target of one function, at the sizes that are likely."""

    @property
    @abstractmethod
    def sample(self) -> Sample: ...

    @abstractmethod
    def kernel_seconds(self, flops: float, nbytes: float) -> float: ...

    @abstractmethod
    def seconds(self, part: Function) -> float:
        """With the runtime's fusions. What it reads from elsewhere is not among its parameters."""

    @abstractmethod
    def may_shrink(self, binding: Binding) -> bool:
        """Whether its kernel gives the same rows when it gets fewer."""

    @abstractmethod
    def writer(self) -> Writer: ...

    def may_replace(self, pick: Binding) -> bool:
        """Whether its result may have storage of its own, in place of part of a larger tensor's."""
        return True

    def commit(self, writers: Sequence[Writer]) -> None:  # noqa: B027 - optional
        """Called once their bindings are in the function."""

    def repeats_of_input(self, param: Atom) -> list[Place]:
        return []


class Graph:
    def __init__(self, module: Module, setting: Setting) -> None:
        self.function, self.dialect, self.setting = module.main, module.dialect, setting
        self.slot = {binding: slot for slot, binding in enumerate(module.main.bindings)}
        self.returned = set(module.main.results)
        self.maker: dict[Atom | None, Binding] = {}
        self.readers: dict[Atom, list[Binding]] = defaultdict(list)
        for binding in module.main.bindings:
            for var in binding.defines():
                self.maker[var] = binding
            for atom in binding.uses():
                self.readers[atom].append(binding)

    def element_readers(self, atom: Atom) -> set[Binding]:
        return {each for each in self.readers[atom] if not self.dialect.reads_sizes(each)}

    def is_pure(self, binding: Binding) -> bool:
        """No write touches its operands or its results."""
        if binding.bodies or Permit.DUPLICATE not in self.dialect.permits(binding):
            return False
        return not self.dialect.observable_storage or self._storages.is_stable(binding)

    def may_shrink(self, binding: Binding) -> bool:
        return self.is_pure(binding) and self.setting.may_shrink(binding)

    def in_one_stretch(self, bindings: Iterable[Binding]) -> bool:
        """No barrier lies between them."""
        if not self.dialect.observable_storage:
            return True
        return len({self._barriers[self.slot[binding]] for binding in bindings}) <= 1

    def is_alias(self, binding: Binding) -> bool:
        """Whether a program could see that its results share the storage of an operand."""
        return self.dialect.observable_storage and bool(self.dialect.aliases(binding))

    def base(self, atom: Atom) -> Atom:
        """What it may be a view of, or itself."""
        return self._bases.get(atom, atom)

    @cached_property
    def _bases(self) -> dict[Atom, Atom]:
        bases: dict[Atom, Atom] = {}
        for binding in filter(self.is_alias, self.function.bindings):
            source = self.dialect.aliases(binding)[0]
            bases.update(dict.fromkeys(binding.defines(), bases.get(source, source)))
        return bases

    @cached_property
    def returned_views(self) -> Counter[Atom]:
        """How many results there are of each base."""
        return Counter(map(self.base, self.returned))

    def share(self, demand: Demand | None) -> float:
        return 1.0 if demand is None else demand.share(self.setting.sample)

    def seconds(self, binding: Binding, member: Member | None = None) -> float:
        """By the roofline, as a kernel of its own: whole, or as that member."""
        if self.dialect.is_view(binding) or self.dialect.reads_sizes(binding):
            return 0.0
        sample, share = self.setting.sample, self.share(member and member.demand)
        demands = member.operands if member else [None] * len(binding.operands)
        pairs = zip(binding.operands, demands, strict=True)
        read = sum(sample.nbytes(atom) * self.share(demand) for atom, demand in pairs if atom)
        written = sum(map(sample.nbytes, binding.defines())) * (
            1 if member and member.summed else share
        )
        flops = self.dialect.flops(binding, sample.shape) * share
        return self.setting.kernel_seconds(flops, read + written)

    def saving(self, member: Member) -> float:
        if member.is_reshape:
            return 0.0
        rest = 0.0 if member.vanishes else self.seconds(member.binding, member)
        return self.seconds(member.binding) - rest

    def copying(self, atom: Atom, demand: Demand | None = None) -> float:
        return self.setting.kernel_seconds(
            0, 2 * self.setting.sample.nbytes(atom) * self.share(demand)
        )

    @cached_property
    def _storages(self) -> Storages:
        (storages := Storages(self.dialect)).scan(self.function)
        return storages

    @cached_property
    def _barriers(self) -> list[int]:
        return list(accumulate(map(self.dialect.is_barrier, self.function.bindings), initial=0))
