"""The findings of `morphoslide check`, and their formatting."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field

from morphoslide.core.errors import InputError
from morphoslide.core.problems import Problem, group_problems
from morphoslide.study.slide_sheet import SlideRow

# A message is merged across slides only if at least this many slides have it.
MIN_GROUPED_SLIDE_COUNT = 4
_MAX_LISTED_NAME_COUNT = 5


@dataclass
class Findings:
    summary: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    exclusions: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    @contextmanager
    def collect_errors(self) -> Iterator[None]:
        """Record an InputError, which has a problem on each line, and continue."""
        try:
            yield
        except InputError as error:
            self.errors += str(error).splitlines()

    def __str__(self) -> str:
        lines = list(self.summary)
        sections = {
            "Notes": self.notes,
            "Slides whose unreliable indices will be withheld": self.warnings,
            "Slides that will be excluded": self.exclusions,
            "Problems that stop the run": self.errors,
        }
        for title, messages in sections.items():
            if unique_messages := dict.fromkeys(messages):
                lines += [
                    "",
                    f"{title} ({len(unique_messages)}):",
                    *(f"- {line}" for line in unique_messages),
                ]
        if not (self.errors or self.exclusions or self.warnings):
            lines += ["", "No problems found."]
        return "\n".join(lines).strip()


def group_slide_findings(findings: Iterable[tuple[SlideRow, str]]) -> list[str]:
    """Merge the messages that differ only in a slide's id, paths and numbers, if there are many."""
    problems = [
        Problem(_mask_slide_details(row, message), f"slide {row.slide_id}", message)
        for row, message in findings
    ]
    counts = Counter(problem.cause for problem in problems)
    return group_problems(
        problem if counts[problem.cause] >= MIN_GROUPED_SLIDE_COUNT else problem._replace(cause=problem)
        for problem in problems
    )


def _mask_slide_details(row: SlideRow, message: str) -> str:
    paths = [path for path in (row.path, row.annotation, row.mask, row.nuclei, row.export_region) if path]
    details = [f"Slide {row.slide_id}", *map(str, paths), *(path.name for path in paths)]
    for detail in sorted(filter(None, details), key=len, reverse=True):
        message = message.replace(detail, "")
    return re.sub(r"\d[\d.,]*", "", message)


def abbreviate_names(names: Sequence[str]) -> str:
    text = ", ".join(names[:_MAX_LISTED_NAME_COUNT])
    omitted_count = len(names) - _MAX_LISTED_NAME_COUNT
    return f"{text} and {omitted_count} more" if omitted_count > 0 else text
