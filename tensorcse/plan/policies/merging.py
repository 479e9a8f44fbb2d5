"""Fixed rules for what to share, to judge the planner by. They chunk as the heuristic does."""

from tensorcse.plan.policies.base import Heuristic


class AlwaysMerge(Heuristic):
    def may_merge(self, nbytes: int, longer: int) -> bool:
        return True


class NeverMerge(Heuristic):
    def may_merge(self, nbytes: int, longer: int) -> bool:
        return False


class OneMebibyte(Heuristic):
    """The rule that was proposed for Inductor in pytorch/pytorch pull request 184991."""

    def may_merge(self, nbytes: int, longer: int) -> bool:
        return nbytes <= 1 << 20 or longer <= 100
