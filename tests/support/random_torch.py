"""Seeded programs over tensors of shape (rows, 4), with repeats and near-repeats planted."""

import random
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

Step = Callable[[Tensor, Tensor], Tensor]

# The members of a family are equal, or nearly so.
PURE: list[list[Step]] = [
    [lambda a, b: a + b, lambda a, b: b + a, lambda a, b: a.add(b, alpha=2), lambda a, b: a - b],
    [lambda a, b: a * b.sin(), lambda a, b: b.sin() * a, lambda a, b: b * a.sin()],
    [lambda a, b: b.copysign(a * 0.0), lambda a, b: b.copysign(a * -0.0)],
    [
        lambda a, b: a.where(a < b, b),
        lambda a, b: a.where(b > a, b),
        lambda a, b: a.where(a > b, b),
    ],
    [lambda a, b: a.cumsum(1), lambda a, b: a.cumsum(-1), lambda a, b: a.cumsum(0)],
    [lambda a, b: a.sort()[0], lambda a, b: a.sort(1)[1].float(), lambda a, b: a.sort(1, True)[0]],
    [lambda a, b: (a @ b.t() @ a).tanh(), lambda a, b: (a @ b.transpose(1, 0) @ a).tanh()],
    [lambda a, b: a + a.shape[0], lambda a, b: a + torch.cat([a, b]).shape[0] - b.shape[0]],
    [lambda a, b: torch.zeros_like(a), lambda a, b: torch.zeros(a.shape), lambda a, b: a * 0],
]
MOVES: list[list[Step]] = [
    [lambda a, b: a.clone(), lambda a, b: a.double().float(), lambda a, b: a.half().float()],
    [lambda a, b: a.t().t(), lambda a, b: a[:], lambda a, b: a.t().contiguous().t()],
    [lambda a, b: a.reshape(-1, 2, 2).reshape(-1, 4), lambda a, b: a[None].expand(1, -1, 4)[0]],
    [
        lambda a, b: torch.cat([a[:, :1], a[:, 1:]], 1),
        lambda a, b: torch.cat([a[:, :1], b[:, 1:]], 1),
        lambda a, b: torch.cat([a[:, 1:], a[:, :1]], -1),
    ],
    [
        lambda a, b: torch.cat([a, b])[: a.shape[0]],
        lambda a, b: torch.cat([a, b], 1)[:, 4:],
        lambda a, b: torch.cat([a, b], 1)[:, 1:][:, 1:5],
    ],
]
WRITES: list[list[Step]] = [
    [lambda a, b: a.add_(1), lambda a, b: a.copy_(b * 2), lambda a, b: (a[:, 1:].mul_(2), a)[1]]
]
DRAWS: list[list[Step]] = [
    [lambda a, b: a + torch.rand_like(a), lambda a, b: torch.dropout(a, 0.5, True)]
]


def _branch(first: Step, second: Step, a: Tensor, b: Tensor) -> Tensor:
    a, b = a.contiguous() * 1, b.contiguous() * 1
    branches = (lambda: first(a, b) + second(a, b).cos(), lambda: first(a, b) * 2)
    return first(a, b) + torch.cond(a.sum() > 0, *branches)


def _loop(first: Step, second: Step, a: Tensor, b: Tensor) -> Tensor:
    a, b = a.contiguous() * 1, b.contiguous() * 1
    trips = (a.sum() > 0) * 2

    def body(i: Tensor, carry: Tensor) -> tuple[Tensor, Tensor]:
        return i + 1, (first(a, b) + second(carry, b)).sin()

    start = torch.zeros((), dtype=torch.int64), a.cos()
    return torch.while_loop(lambda i, _: i < trips, body, start)[1]


def random_program(
    seed: int, *, writes: bool = True, control: bool = False, length: int = 14
) -> Callable[[Tensor, Tensor], tuple[Tensor, ...]]:
    rng = random.Random(seed)
    families = PURE + MOVES + DRAWS + (WRITES if writes else [])
    if control:
        steps = [rng.choice(rng.choice(PURE)) for _ in range(2)]
        nested = [partial(_branch, *steps), partial(_loop, *steps)]
    plan: list[tuple[list[Step], Step, int, int]] = []
    for known in range(2, length + 2):
        if control and known == length // 2:
            family, a, b = nested, rng.randrange(known), rng.randrange(known)
        elif plan and rng.random() < 0.5:
            family, _, a, b = rng.choice(plan)
        else:
            family, a, b = rng.choice(families), rng.randrange(known), rng.randrange(known)
        plan.append((family, rng.choice(family), a, b))
    returned = rng.sample(range(length + 2), 3)

    def program(x: Tensor, y: Tensor) -> tuple[Tensor, ...]:
        values = [x, y]
        for _, step, a, b in plan:
            values.append(step(values[a], values[b]))
        # Every value is read, so that no draw is dead and a bad merge shows.
        return torch.stack(values), *[values[index] for index in returned]

    return program
