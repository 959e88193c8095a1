"""Render pages and SVG figures from templates. Every value is escaped, so user text cannot become markup."""

import math
import re
import textwrap
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from jinja2 import Environment, FileSystemLoader, StrictUndefined

from morphoslide.core.tables import write_table
from morphoslide.report import formatting

_LABEL_CHARACTER_PX = 7.2
_CAPTION_CHARACTER_PX = 6.2
_MIN_CAPTION_WIDTH_PX = 360
_FILTERS = (
    formatting.format_count,
    formatting.format_index_value,
    formatting.format_number,
    formatting.format_p_value,
    formatting.format_percent,
    formatting.get_index_class,
    formatting.get_index_title,
    formatting.get_index_unit,
    formatting.pluralise_noun,
    formatting.truncate_label,
)


def build_viewer_link(page: str, box: list[int], layer: str = "") -> str:
    """Return the URL of a slide's `page` that highlights `box` (level-0 x, y, width, height) on `layer`."""
    query = f"mark={','.join(map(str, box))}"
    if layer:
        query += f"&map={layer}"
    return f"{page}?{query}#viewer"


_environment = Environment(
    loader=FileSystemLoader(Path(__file__).with_name("templates")),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
_environment.filters |= {function.__name__: function for function in _FILTERS}
_environment.tests |= {"na": pd.isna, "notna": pd.notna, "fraction_index": formatting.is_fraction_index}
_environment.globals |= {"zip": zip, "build_viewer_link": build_viewer_link}


@dataclass(frozen=True)
class Axis:
    """Maps `low` to pixel `start` and `high` to pixel `end`. Values outside that range are clipped."""

    low: float
    high: float
    start: float
    end: float
    logarithmic: bool = False

    def __call__(self, value: float) -> float:
        transform = math.log if self.logarithmic else float
        clipped = min(max(value, self.low), self.high)
        low, position, high = map(transform, (self.low, clipped, self.high))
        return round(self.start + (self.end - self.start) * (position - low) / (high - low), 1)

    def list_ticks(self, max_count: int = 8) -> list[tuple[float, str]]:
        """Return the value and label of each tick. `max_count` is approximate, and for a linear axis only."""
        if self.logarithmic:
            mantissas = (1, 2, 5) if self.high / self.low <= 200 else (1,)
            values = [mantissa * 10.0**power for power in range(-3, 4) for mantissa in mantissas]
        else:
            step = round_length((self.high - self.low) / max_count * 2)
            values = list(np.arange(math.ceil(self.low / step), self.high / step + 1e-9) * step)
        return [(value, f"{value:,g}") for value in values if self.low <= value <= self.high * (1 + 1e-9)]


def round_length(length: float) -> float:
    """Round `length` down to 1, 2 or 5 times a power of ten."""
    power = 10.0 ** math.floor(math.log10(length))
    return power * max(mantissa for mantissa in (1, 2, 5) if mantissa * power <= length * (1 + 1e-9))


@dataclass(frozen=True)
class Figure:
    name: str  # the stem of its .svg and .tsv files
    svg: str
    table: pd.DataFrame
    caption: str = ""  # names the content and the patients; also written into the SVG file

    def attach_caption(self, caption: str, **columns: str) -> Figure:
        """Return a copy with `caption`, and with constant `columns` that record it in the table."""
        return replace(self, caption=caption, table=self.table.assign(**columns))

    def save(self, directory: Path) -> None:
        write_table(directory / f"{self.name}.tsv", self.table)
        (directory / f"{self.name}.svg").write_text(append_caption(self.svg, self.caption), "utf-8")


def append_caption(svg: str, caption: str) -> str:
    width, height = map(float, re.findall(r'viewBox="0 0 (\S+) (\S+)"', svg)[0])
    width = max(width, _MIN_CAPTION_WIDTH_PX)
    lines = textwrap.wrap(caption, int((width - 16) / _CAPTION_CHARACTER_PX))
    return render_template("captioned.svg", svg=svg, width=width, height=height, lines=lines, caption=caption)


def load_templates() -> None:
    for name in _environment.list_templates():
        _environment.get_template(name)


def render_template(template: str, **values: Any) -> str:
    return _environment.get_template(template).render(values)


def estimate_label_width(labels: list[str]) -> int:
    """Estimate the width in pixels of the longest of `labels`, with padding."""
    character_count = min(formatting.MAX_LABEL_LENGTH, max(map(len, labels), default=0))
    return round(_LABEL_CHARACTER_PX * character_count) + 14
