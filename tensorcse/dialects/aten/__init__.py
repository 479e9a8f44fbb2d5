"""PyTorch's operators, at the level of ATen."""

from tensorcse.dialects.aten.dialect import AtenDialect

__all__ = ["AtenDialect"]
