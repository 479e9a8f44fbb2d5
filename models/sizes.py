"""The three sizes at which every workload has inputs."""

from typing import Literal

Size = Literal["small", "odd", "large"]
SIZES: tuple[Size, ...] = ("small", "odd", "large")


def by_size[T](small: T, odd: T, large: T) -> dict[str, T]:
    """`odd` should share no factor with likely chunk counts, and have a batch above 1."""
    return {"small": small, "odd": odd, "large": large}
