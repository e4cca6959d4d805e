"""Chooses some of a checkpoint's tensors by name."""

import re
from collections.abc import Iterable, Sequence

# A pattern that whole names must match, or the names.
Select = str | re.Pattern[str] | Iterable[str]


def indexes(select: Select, names: Sequence[str]) -> list[int]:
    """In rising order. ValueError for a pattern that matches nothing, or a name that is absent."""
    if not isinstance(select, str | re.Pattern):
        wanted = dict.fromkeys(select)
        stored = set(names)
        if absent := [name for name in wanted if name not in stored]:
            more = f", nor {len(absent) - 1} more of `select`" if len(absent) > 1 else ""
            raise ValueError(f"the checkpoint has no tensor {absent[0]!r}{more}")
        return [index for index, name in enumerate(names) if name in wanted]
    try:
        pattern = re.compile(select)
    except re.error as error:
        raise ValueError(f"select={select!r} is not a regular expression: {error}") from None
    if found := [index for index, name in enumerate(names) if pattern.fullmatch(name)]:
        return found
    example = f", such as {names[0]!r}" if names else ""
    raise ValueError(
        f"select={pattern.pattern!r} matches no tensor; it must match a whole name{example}, so "
        "put .* around a part of one"
    )
