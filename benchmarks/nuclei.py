"""Scores and CPU time of every segmenter, and of two peers, on annotated images.

    python benchmarks/nuclei.py INDEX.tsv [--split test] [--peers [--histomicstk-python PYTHON]]

Scores are means over images, at the labels' own resolution. `counts` is the number of nuclei found in the
images reduced to 0.5 um/px, over that in the originals. Time is per 500 x 500 um, and for our segmenters
includes the survey that a slide needs only once. Set OMP_NUM_THREADS=1, and use a quiet machine.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import cv2
import numpy as np
import pandas as pd

import morphoslide
from morphoslide.api import ANALYSIS_MPP
from morphoslide.nuclei.objects import resize_labels
from morphoslide.nuclei.scores import score_labels
from morphoslide.nuclei.segmenters import SEGMENTERS
from morphoslide.training.annotated_images import AnnotatedImage, read_annotated_images

BLOCK_UM2 = 500**2
PEERS_FILE = Path(__file__).with_name("peers.py")
# Runs in the peer's environment, which need not have morphoslide.
PEER_SCRIPT = """
import runpy, sys, time, warnings, numpy
warnings.simplefilter("ignore")
segment = runpy.run_path(sys.argv[1])["segment_with_" + sys.argv[2]]
images = list(numpy.load(sys.argv[3]).values())
segment(images[0])
start = time.process_time()
labels = [segment(image)[1] for image in images]
print(time.process_time() - start)
numpy.savez(sys.argv[3], *labels)
"""


def downsample_image(image: AnnotatedImage) -> np.ndarray:
    zoom = image.mpp / ANALYSIS_MPP
    return cv2.resize(image.rgb, None, fx=zoom, fy=zoom, interpolation=cv2.INTER_AREA)


def summarise_scores(
    images: list[AnnotatedImage], predictions: list[np.ndarray], seconds: float
) -> dict[str, float]:
    scores = pd.DataFrame(
        score_labels(image.labels, labels) for image, labels in zip(images, predictions, strict=True)
    )
    blocks = sum(image.labels.size * image.mpp**2 for image in images) / BLOCK_UM2
    return scores.mean().to_dict() | {"cpu_s_per_block": seconds / blocks}


def run_segmenter(images: list[AnnotatedImage], method: str, file: Path | None) -> dict[str, float]:
    def segment_image(rgb: np.ndarray, mpp: float) -> np.ndarray:
        return morphoslide.segment(rgb, mpp=mpp, method=method, segmenter_file=file)

    def count_nuclei(predictions: list[np.ndarray]) -> int:
        return sum(np.count_nonzero(np.unique(labels)) for labels in predictions)

    coarse = [segment_image(downsample_image(image), ANALYSIS_MPP) for image in images]
    segment_image(images[0].rgb, images[0].mpp)  # loads the remaining kernels
    start = time.process_time()
    predictions = [segment_image(image.rgb, image.mpp) for image in images]
    return summarise_scores(images, predictions, time.process_time() - start) | {
        "counts": count_nuclei(coarse) / count_nuclei(predictions)
    }


def run_peer(images: list[AnnotatedImage], peer: str, python: str) -> dict[str, float]:
    with tempfile.TemporaryDirectory() as directory:
        exchange = Path(directory, "arrays.npz")
        np.savez(exchange, *map(downsample_image, images))
        seconds = float(subprocess.check_output([python, "-c", PEER_SCRIPT, PEERS_FILE, peer, exchange]))
        with np.load(exchange) as arrays:
            pairs = zip(arrays.values(), images, strict=True)
            predictions = [resize_labels(labels, image.labels.shape) for labels, image in pairs]
    return summarise_scores(images, predictions, seconds)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("index", type=Path, help="a table with the columns image, labels and mpp")
    parser.add_argument("--split")
    parser.add_argument("--only", nargs="*", choices=SEGMENTERS, default=SEGMENTERS)
    parser.add_argument("--segmenter-file", type=Path, help="for the segmenters named by --only")
    parser.add_argument("--peers", action="store_true", help="also score scikit-image and HistomicsTK")
    parser.add_argument("--histomicstk-python", default=sys.executable)
    arguments = parser.parse_args()
    cv2.setNumThreads(1)
    images = list(read_annotated_images(arguments.index, arguments.split))
    rows = {method: run_segmenter(images, method, arguments.segmenter_file) for method in arguments.only}
    if arguments.peers:
        for peer, python in (("skimage", sys.executable), ("histomicstk", arguments.histomicstk_python)):
            rows[peer] = run_peer(images, peer, python)
    print(pd.DataFrame(rows).T.to_string(float_format="{:.3f}".format, na_rep=""))


if __name__ == "__main__":
    main()
