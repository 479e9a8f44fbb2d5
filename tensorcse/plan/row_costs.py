"""What removing rows saves in a runtime.

It is priced by the roofline, so that no calibration changes the program that a stored plan names.
"""

from abc import abstractmethod

from tensorcse.cost.roofline import ROOFLINES, Roofline
from tensorcse.ir.program import Function
from tensorcse.passes.rows.graph import Setting
from tensorcse.plan.problem import Problem
from tensorcse.plan.runtime import Runtime


class RuntimeSetting(Setting):
    @property
    @abstractmethod
    def runtime(self) -> Runtime: ...

    @property
    def _roofline(self) -> Roofline:
        return ROOFLINES["cpu" if self.runtime.device == "cpu" else "cuda"]

    def kernel_seconds(self, flops: float, nbytes: float) -> float:
        rates = self._roofline
        busy = max(flops / rates.flops_per_second, nbytes / rates.bytes_per_second)
        return rates.launch_seconds + busy

    def seconds(self, part: Function) -> float:
        problem = Problem(part, self.runtime, self.sample, as_written=True)
        problem.cost = self._roofline
        return problem.timing.unplanned
