"""Lambda lifting and its inverse.

If(c, then=func() { return x + 1 })    ->    If(c, then=@f[x]), with @f(x) { return x + 1 }
"""

from collections.abc import Callable
from dataclasses import replace

from tensorcse.ir.program import Atom, Binding, Body, Function, Module, Var


def lift(module: Module) -> None:
    """Make every nested function a closed, module-level one."""
    for function in module.functions():
        for binding in function.bindings:
            for body in binding.bodies:
                if body.captures is None:
                    close(body)


def close(body: Body) -> None:
    """Turn what a nested function reads from outside into parameters, in order of first use.

    The bodies within it must be closed already.
    """
    function = body.function
    local = {*function.params, *(var for b in function.bindings for var in b.defines())}
    params: dict[Atom, Var] = {}

    def inside(atom: Atom) -> Atom:
        if not isinstance(atom, Var) or atom in local:
            return atom
        if atom not in params:
            params[atom] = Var(atom.type, atom.name)
        return params[atom]

    for binding in function.bindings:
        rewire(binding, inside)
    function.results = [inside(atom) for atom in function.results]
    function.params += params.values()
    body.captures = tuple(params)


def nest(body: Body) -> Body:
    """A private copy of a closed function that reads its captures directly."""
    function, captures = body.function, body.captures or ()
    own = len(function.params) - len(captures)
    values: dict[Atom, Atom] = dict(zip(function.params[own:], captures, strict=True))

    def copy(var: Var) -> Var:
        new = values[var] = Var(var.type, var.name, var.origin)
        return new

    def value(atom: Atom) -> Atom:
        return values.get(atom, atom)

    params = [copy(param) for param in function.params[:own]]
    bindings = []
    for binding in function.bindings:
        results = [result and copy(result) for result in binding.results]
        copied = replace(binding, results=results, bodies=[replace(b) for b in binding.bodies])
        rewire(copied, value)
        bindings.append(copied)
    returned = [value(atom) for atom in function.results]
    nested = replace(function, params=params, bindings=bindings, results=returned)
    return Body(body.role, nested, None, body.origin)


def snapshot(function: Function) -> Function:
    """A copy of a lifted function. It shares the variables, so simplifying types it too."""
    bindings = [
        replace(b, results=list(b.results), bodies=[replace(body) for body in b.bodies])
        for b in function.bindings
    ]
    return replace(function, bindings=bindings, results=list(function.results))


def rewire(binding: Binding, value: Callable[[Atom], Atom]) -> None:
    binding.operands = tuple([atom and value(atom) for atom in binding.operands])
    for body in binding.bodies:
        if body.captures:
            body.captures = tuple(map(value, body.captures))
