"""PyTorch's private names exist, and stand in one module."""

import re
from pathlib import Path

import tensorcse
from tensorcse.support import torch_private

PRIVATE = re.compile(r"\btorch(\.\w+)*\._[A-Za-z]|from torch[\w.]* import _")


def test_each_is_found():
    assert all(getattr(torch_private, name) is not None for name in torch_private.PLACES)


def test_no_other_module_names_one():
    sources = Path(tensorcse.__file__).parent.rglob("*.py")
    # The dialect knows `torch._sym_sqrt` and its like by name, as it does any operator.
    found = {p.name for p in sources if PRIVATE.search(p.read_text().replace('"torch._sym_"', ""))}
    assert found == {"torch_private.py"}
