"""Regions for tests to force on a program, whether or not they would save memory."""

from tensorcse.plan.regions.finder import Finder


def upstream(state, output, axis):
    """Every region that ends in `output`, the longest last."""
    if state.problem.sample.shape(output)[axis] < 2:
        return []
    finder = Finder(state, output, axis)
    return list(filter(None, map(finder.from_stop, list(finder.upstream()))))


def around(state, seed, axis):
    if state.problem.sample.shape(seed)[axis] < 2:
        return []
    return list(Finder(state, seed, axis).around())


def in_pieces(region, count):
    """About that many."""
    _, length, _, _, alignment = region.tiling
    return region.in_pieces_of(-(-length // count // alignment) * alignment)
