"""Copying protobuf messages in part."""

from collections.abc import Iterable

from google.protobuf.message import Message


def copy_except[M: Message](source: M | None, target: M, skipped: Iterable[str]) -> M:
    for field, value in source.ListFields() if source is not None else ():
        if field.name in skipped:
            continue
        if isinstance(value, int | float | str | bytes):
            setattr(target, field.name, value)
        elif isinstance(value, Message):
            getattr(target, field.name).CopyFrom(value)
        else:
            getattr(target, field.name).extend(value)
    return target
