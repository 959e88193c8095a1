"""Simulate cohorts with correlated indices and known effects, to test the statistics for false positives."""

import numpy as np
import pandas as pd

from morphoslide.statistics.validation import PatientData


def _simulate_indices(patient_count: int, index_count: int, rng: np.random.Generator) -> np.ndarray:
    factors = rng.normal(size=(patient_count, 3))[:, np.arange(index_count) % 3]
    return np.asarray((factors + rng.normal(size=factors.shape)) / 2**0.5)


def simulate_patients(
    seed: int, *, effect: float, size: int = 100, indices: int = 30, age_effect: float = 0.4
) -> PatientData:
    """Simulate `size` patients with `indices` index columns, of whom about 60 % have the event.

    `effect` and `age_effect` are the log hazard ratios per SD of index0 and of age. The indices share three
    latent factors, which explain half of their variance.
    """
    rng = np.random.default_rng(seed)
    patient_ids = [f"P{number}" for number in range(size)]
    values = _simulate_indices(size, indices, rng)
    age = rng.normal(size=size)
    event_time = rng.exponential(size=size) / np.exp(effect * values[:, 0] + age_effect * age)
    censoring_time = rng.exponential(1.6, size)
    return PatientData(
        pd.DataFrame(values, patient_ids).add_prefix("index"),
        pd.DataFrame({"age": 62 + 9 * age}, patient_ids),
        pd.DataFrame(
            {
                "time": np.minimum(event_time, censoring_time),
                "event": (event_time <= censoring_time).astype(float),
            },
            patient_ids,
        ),
    )


def simulate_site_study(
    seed: int, *, effect: float = 0, patient_count: int = 200, site_count: int = 6, index_count: int = 10
) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Return a patient table and a clinical table, in which the site confounds every association.

    Sites shift each index by 0.7 SD, and each log hazard and log odds by 0.5. The clinical table has two
    endpoints (death and relapse), the binary outcome `responded`, and the categories of `grade`.
    `effect` is the log hazard ratio of death per SD of the first index.
    """
    rng = np.random.default_rng(seed)
    sites = rng.integers(site_count, size=patient_count)
    values = _simulate_indices(patient_count, index_count, rng)
    shifted = values + rng.normal(0, 0.7, (site_count, index_count))[sites]
    age = rng.normal(size=patient_count)
    death_shift, relapse_shift, response_shift, grade_shift = rng.normal(0, 0.5, (4, site_count))[:, sites]
    patient_ids = [f"P{number:05d}" for number in range(patient_count)]
    patients = pd.DataFrame(0.5 + shifted / 12).add_prefix("fraction_class")
    patients = patients.assign(
        patient_id=patient_ids, used_in_training=False, site=[f"S{site}" for site in sites]
    )
    clinical = pd.DataFrame({"patient_id": patient_ids, "age": 62 + 9 * age})
    for time_column, event_column, log_hazard in (
        ("time", "event", effect * values[:, 0] + 0.4 * age + death_shift),
        ("relapse_time", "relapsed", relapse_shift),
    ):
        event_time = rng.exponential(1000 / np.exp(log_hazard))
        censoring_time = rng.exponential(1600, patient_count)
        clinical[time_column] = np.ceil(np.minimum(event_time, censoring_time))
        clinical[event_column] = (event_time <= censoring_time).astype(int)
    clinical["responded"] = (rng.logistic(response_shift) > 0).astype(int)
    clinical["grade"] = np.array(["I", "II", "III"])[np.digitize(rng.logistic(grade_shift), [-0.7, 0.7])]
    return patients, clinical
