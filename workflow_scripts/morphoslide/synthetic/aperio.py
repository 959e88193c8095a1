"""Write an RGB array as an Aperio slide that OpenSlide opens."""

from pathlib import Path

import cv2
import numpy as np
import tifffile

TILE_PX = 240
LEVEL_DOWNSAMPLE = 4


def write_aperio(path: Path, rgb: np.ndarray, mpp: float | None, *, lossless: bool = False) -> Path:
    """Write `rgb` as a pyramid of JPEG or `lossless` tiles. If `mpp` is None, the file has no pixel size."""
    scale_metadata = "" if mpp is None else f"|AppMag = {round(10 / mpp)}|MPP = {mpp}"
    path.parent.mkdir(parents=True, exist_ok=True)
    with tifffile.TiffWriter(path) as tiff:
        while True:
            tiff.write(
                rgb,
                tile=(TILE_PX, TILE_PX),
                photometric="rgb",
                compression="zlib" if lossless else "jpeg",
                compressionargs={"level": 1 if lossless else 85},
                description=f"Aperio Image Library\r\nWritten by morphoslide{scale_metadata}",
                metadata=None,
            )
            height, width = (side // LEVEL_DOWNSAMPLE for side in rgb.shape[:2])
            if min(height, width) < TILE_PX // 2:
                return path
            cropped = rgb[: height * LEVEL_DOWNSAMPLE, : width * LEVEL_DOWNSAMPLE]
            rgb = cv2.resize(cropped, (width, height), interpolation=cv2.INTER_AREA)
