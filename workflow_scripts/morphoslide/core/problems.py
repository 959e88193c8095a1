"""Report many problems that have one cause as one message."""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

MAX_LISTED_COUNT = 10


class Problem(NamedTuple):
    cause: Hashable  # equal for problems that one remedy solves
    subject: str  # short, such as "line 4" or "slide a"
    message: str


def group_problems(problems: Iterable[Problem]) -> list[str]:
    """Return one line per cause: the first problem's message, then the subjects of the others."""
    groups: defaultdict[Hashable, list[Problem]] = defaultdict(list)
    for problem in dict.fromkeys(problems):
        groups[problem.cause].append(problem)
    lines = []
    for first, *others in groups.values():
        subjects = abbreviate_list([problem.subject for problem in others])
        suffix = f" The same applies to {len(others):,} more: {subjects}." if others else ""
        lines.append(" ".join(first.message.splitlines()) + suffix)
    return lines


def abbreviate_list(items: Sequence[str]) -> str:
    """Join the first MAX_LISTED_COUNT `items`, and say if there are others."""
    return ", ".join(items[:MAX_LISTED_COUNT]) + (", and others" if len(items) > MAX_LISTED_COUNT else "")
