"""Sparse coding against SPAMS, dense SIFT, and the Python functions, on one thread.

OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 python benchmarks/kernels.py DATA/nuclei/monuseg/index.tsv
"""

import argparse
import time
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import spams

import morphoslide
from morphoslide.nuclei.columns import FEATURES
from morphoslide.papers.baselines import compute_dense_sift
from morphoslide.papers.coding import learn_sparse_dictionary
from morphoslide.papers.lasso import compute_lasso_objective, solve_lasso
from morphoslide.training.annotated_images import read_annotated_images

SPARSITY = 0.15


def measure_seconds(work: Callable[[], object]) -> float:
    """Return the minimum CPU time of three calls, so that loading kernels does not count."""
    times = []
    for _ in range(3):
        start = time.process_time()
        work()
        times.append(time.process_time() - start)
    return min(times)


def time_sparse_coding(features: np.ndarray) -> None:
    rows = (features - features.mean(axis=0)) / features.std(axis=0)
    atoms = learn_sparse_dictionary(rows, 1024, SPARSITY, 0)
    rows = rows[:5000]
    x = np.asfortranarray(rows.T)
    d = np.asfortranarray(atoms.T)
    our_seconds = measure_seconds(lambda: solve_lasso(rows, atoms, SPARSITY))
    spams_seconds = measure_seconds(lambda: spams.lasso(x, D=d, lambda1=SPARSITY / 2, numThreads=1))
    z = spams.lasso(x, D=d, lambda1=SPARSITY / 2, numThreads=1).toarray()
    objective = ((x - d @ z) ** 2).sum(axis=0) + SPARSITY * np.abs(z).sum(axis=0)
    excess = (
        compute_lasso_objective(rows, atoms, solve_lasso(rows, atoms, SPARSITY), SPARSITY) / objective - 1
    ).max()
    speedup = spams_seconds / our_seconds
    print(f"lasso, 1,024 atoms: {speedup:.1f} times as fast as SPAMS; objective within {excess:.0e}")


def time_python_functions(rgb: np.ndarray) -> None:
    labels = morphoslide.segment(rgb, mpp=0.5)
    segment = measure_seconds(lambda: morphoslide.segment(rgb, mpp=0.5))
    measure = measure_seconds(lambda: morphoslide.measure(rgb, labels, mpp=0.5))
    print(f"{len(rgb)} px, {labels.max()} nuclei: segment {segment:.3f} s, measure {measure:.3f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("index", type=Path)
    arguments = parser.parse_args()
    cv2.setNumThreads(0)
    images = list(read_annotated_images(arguments.index, "validation"))
    tables = [morphoslide.measure(image.rgb, image.labels, mpp=image.mpp) for image in images]
    time_sparse_coding(np.concatenate([table[list(FEATURES)] for table in tables]))
    fields = [cv2.resize(image.rgb, (500, 500), interpolation=cv2.INTER_AREA) for image in images]
    mosaic = np.vstack(
        [np.hstack([fields[(8 * row + column) % len(fields)] for column in range(8)]) for row in range(8)]
    )
    print(f"dense SIFT: {measure_seconds(lambda: compute_dense_sift(mosaic[:1000, :1000])):.3f} s a block")
    for side in (250, 1000, 4000):
        time_python_functions(mosaic[:side, :side])
