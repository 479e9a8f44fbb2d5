"""Times PyTorch modules, and plans for them, as the backends run them."""

import itertools
import random
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx, nn

from tensorcse.cost.fitting import Timed, Trial
from tensorcse.cost.kernels import Runs
from tensorcse.driver.calibration import torch_blocks
from tensorcse.driver.calibration.random_plans import log_uniform, some_plan
from tensorcse.driver.torch.planning import TorchPlanning, with_private_reshapes
from tensorcse.driver.torch.ranges import MakeRuntime
from tensorcse.ir import sizes
from tensorcse.ir.program import Function, Module
from tensorcse.ir.sample import Sample
from tensorcse.plan.problem import Problem
from tensorcse.plan.state import State
from tensorcse.support.timing import interleaved, typical
from tensorcse.targets.torch.eager import compiler
from tensorcse.targets.torch.eager.runtime import EagerRuntime
from tensorcse.targets.torch.inductor import compiler as inductor
from tensorcse.targets.torch.inductor.runtime import InductorRuntime
from tensorcse.targets.torch.inductor.steering import OPTIONS, SteeredRuntime

_SIZES = 8


class _Imposed(TorchPlanning):
    """Takes the plan that `choose` makes, good or bad."""

    def __init__(
        self, runtime: MakeRuntime, choose: Callable[[Problem], State], most_pieces: int | None
    ) -> None:
        super().__init__(runtime, None)
        self._choose, self._most_pieces = choose, most_pieces

    def _plan(self, module: Module, original: Function) -> None:
        runtime, sample = self._model(module)
        runtime.most_pieces = self._most_pieces or runtime.most_pieces
        self.state = self._choose(Problem(with_private_reshapes(module), runtime, sample))
        if self.state.moves:
            module.main = runtime.lower(self.state.planned())


class Compiled:
    """A module through one backend, under the plan that `choose` makes for the first call."""

    def __init__(
        self,
        module: nn.Module,
        runtime: str,
        choose: Callable[[Problem], State] = State.initial,
        *,
        dynamic: bool = False,
        most_pieces: int | None = None,
    ) -> None:
        self._is_eager = runtime == "eager"
        inductor_model = InductorRuntime if choose == State.initial else SteeredRuntime
        self._model = EagerRuntime if self._is_eager else inductor_model
        self._planning = _Imposed(self._model, choose, most_pieces)
        self._ran: tuple[State, Sequence[Any]] | None = None
        self._call = torch.compile(module, backend=self._backend, dynamic=dynamic, fullgraph=True)

    def __call__(self, *inputs: Any) -> None:
        with torch.no_grad():
            self._call(*inputs)
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()

    @property
    def state(self) -> State:
        """Of the latest call, at its sizes if nothing was planned."""
        assert self._ran is not None
        state, arguments = self._ran
        if state.moves:
            return state
        module, function = state.problem.runtime.module, state.problem.function
        numbers = zip(function.params, arguments, strict=True)
        given = ((p.type.contents[0], n) for p, n in numbers if p.type.contents)
        sample = Sample({factor: n for size, n in given for factor in sizes.factors(size)})
        return State.initial(Problem(function, self._model(module, sample), sample))

    def runs(self) -> Runs:
        state = self.state
        return state.problem.timing.runs(state)

    def _backend(self, graph: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
        if self._is_eager:
            compiled = compiler.compile_graph(graph, inputs, self._rewrite)
        else:
            planned = OPTIONS if self._model is SteeredRuntime else {}
            compiled = inductor.compile_graph(
                graph,
                inputs,
                self._rewrite,
                None,
                {},
                key="probe",
                always_rewrite=True,
                steering=planned,
            ).run
        state = self._planning.state

        def run(*arguments: Any) -> Any:
            self._ran = state, arguments
            return compiled(*arguments)

        return run

    def _rewrite(self, graph: fx.GraphModule) -> None:
        self._planning.rewrite(graph, "eager" if self._is_eager else "inductor")


def random_plans(module: nn.Module, runtime: str, rng: random.Random) -> list[Compiled]:
    """Few, and with few pieces, where they have to be compiled."""
    count, most = (3, 32) if runtime == "eager" else (1, 8)
    choose = partial(some_plan, rng=rng)
    return [Compiled(module, runtime, choose, most_pieces=most) for _ in range(count)]


def trial(variants: Sequence[Compiled], inputs: Sequence[Any]) -> Trial:
    seconds = typical(interleaved([partial(each, *inputs) for each in variants], 5))
    return Trial([Timed(a.runs(), b) for a, b in zip(variants, seconds, strict=True)])


def probes(runtime: str, device: str, threads: int, seed: int) -> Iterator[Trial]:
    """Compiling takes longer than timing, so each module is timed at many sizes."""
    torch.set_num_threads(threads)
    for index in itertools.count():
        torch.compiler.reset()
        block = torch_blocks.generate(rng := random.Random(f"{seed} {index}"), index)
        module = block.module.eval().to(device)
        whole = Compiled(module, runtime, dynamic=True)
        for size in range(_SIZES):
            seconds = log_uniform(rng, 5e-5, 3e-2) if size else 2e-2
            yield trial([whole], [torch.randn(block.shape(seconds), device=device)])
        if block.is_layer:
            plans = random_plans(module, runtime, rng)
            x = torch.randn(block.shape(log_uniform(rng, 5e-3, 6e-2)), device=device)
            yield trial([whole, *plans], [x])
