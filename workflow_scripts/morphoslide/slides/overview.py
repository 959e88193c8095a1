"""Read a whole slide as one small image, in chunks of bounded size."""

from dataclasses import dataclass, replace

import numpy as np

from morphoslide.core.errors import UnreadableRegionError
from morphoslide.core.grid import Box, Grid, View
from morphoslide.core.parallel import map_in_order
from morphoslide.slides.reader import Slide, bisect_box

_CHUNK_PX = 512
_MIN_CHUNK_UM = 160  # an undecodable chunk is bisected until its longer side is at most this


@dataclass(frozen=True)
class Overview:
    rgb: np.ndarray  # white where unscanned or unreadable
    unscanned: np.ndarray
    unreadable: np.ndarray


def read_overview(slide: Slide, view: View, threads: int) -> Overview:
    """Read all of `view`. Chunks that cannot be decoded are bisected, to localise the damage."""
    shape = view.height, view.width
    overview = Overview(np.full((*shape, 3), 255, np.uint8), np.zeros(shape, bool), np.zeros(shape, bool))

    def read_chunk(box: Box, source: Slide = slide) -> None:
        try:
            region = source.read_region(view, box)
        except UnreadableRegionError:
            if max(box.width, box.height) > max(1, _MIN_CHUNK_UM / view.mpp):
                for half in bisect_box(box):
                    read_chunk(half)
            elif len(source.levels) > 1:
                # One bad tile of a coarse level spans millimetres that may be intact at full resolution.
                read_chunk(box, replace(slide, levels=slide.levels[:1]))
            else:
                overview.unreadable[box.to_slices(view.box)] = True
            return
        overview.rgb[box.to_slices(view.box)] = region.rgb
        if region.scanned is not None:
            overview.unscanned[box.to_slices(view.box)] = ~region.scanned

    grid = Grid(view, _CHUNK_PX, _CHUNK_PX)
    list(map_in_order(read_chunk, (grid.get_box(*index) for index in np.ndindex(grid.shape)), threads))
    return overview
