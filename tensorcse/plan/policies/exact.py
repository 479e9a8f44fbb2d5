"""The best sequence of viable moves, by trying them all."""

from tensorcse.errors import InputError
from tensorcse.plan.decisions import Decision
from tensorcse.plan.policies.base import Policy

MAX_STATES = 20_000
_MAX_SLOTS = 400


class Exact(Policy):
    def finish(self, decision: Decision) -> Decision:
        best, pending, seen = None, [decision], set[object]()
        while pending:
            current = pending.pop()
            if current.done:
                best = min(best or current, current, key=lambda end: end.cost)
                continue
            for choice in current.choices:
                child = current.after(choice)
                key = child.slot, child.target, child.rounds, frozenset(child.state.moves)
                if key not in seen:
                    pending.append(child)
                seen.add(key)
            if len(seen) > MAX_STATES or len(current.state.slots) > _MAX_SLOTS:
                raise InputError(
                    f"the policy 'exact' is for graphs of up to {_MAX_SLOTS} operators and "
                    f"{MAX_STATES:,} partial plans; use 'beam'"
                )
        assert best is not None
        return best
