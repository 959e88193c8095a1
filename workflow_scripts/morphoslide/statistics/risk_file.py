"""A risk score as a JSON file, whose layout docs/risk-score.md gives."""

from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from morphoslide.annotations.identity import SlideIdentity, TrainingIdentities
from morphoslide.core.errors import InputError

if TYPE_CHECKING:
    from morphoslide.statistics.risk_score import RiskScore

VERSION = 2
MAX_FILE_MB = 64
MAX_TERM_COUNT = 10_000
# The coefficient of a rarer category would reveal its patients' outcomes, so it is not saved.
MIN_CATEGORY_PATIENT_COUNT = 5

# Within these bounds no score overflows.
_Number = Annotated[float, Field(ge=-1e30, le=1e30)]
_PositiveNumber = Annotated[float, Field(ge=1e-30, le=1e30)]


class _FrozenModel(BaseModel):
    model_config = ConfigDict(frozen=True, allow_inf_nan=False, defer_build=True)


class WeightedIndex(_FrozenModel):
    index: str
    log_offset: _PositiveNumber | None
    mean: _Number
    sd: _PositiveNumber
    weight: _Number


class SavedCovariateTerm(_FrozenModel):
    column: str
    category: str | None
    alone: _Number  # the coefficient in the model without the score
    with_score: _Number
    mean: _Number | None = None  # `mean` and `sd` are saved for a numeric column, since `format_version` 2
    sd: Annotated[_Number, Field(ge=0)] | None = None


class _Header(_FrozenModel):
    format: Literal["morphoslide risk score"]
    format_version: Annotated[int, Field(ge=1)]


class RiskFile(_Header):
    measured_by: dict[str, str]  # the tissue model and the settings that its indices depend on
    endpoint: str
    indices: Annotated[list[WeightedIndex], Field(max_length=MAX_TERM_COUNT, fail_fast=True)]
    cut: _Number  # the threshold of high risk
    covariates: Annotated[list[SavedCovariateTerm], Field(max_length=MAX_TERM_COUNT, fail_fast=True)]
    score_with_covariates: _Number
    fitted_on: TrainingIdentities | list[str]  # with `format_version` 1, hashes of ids and follow-ups

    @model_validator(mode="after")
    def _check_consistency(self) -> Self:
        if isinstance(self.fitted_on, list) != (self.format_version == 1):
            raise ValueError(f"`fitted_on` is not that of version {self.format_version}")
        if len({weighted.index for weighted in self.indices}) < len(self.indices):
            raise ValueError("`indices` names an index twice")
        if isinstance(self.fitted_on, TrainingIdentities):
            slides = [*self.fitted_on.slides, *self.fitted_on.related_slides]
            if not all(_is_valid_region(slide.region) for slide in slides if slide.region):
                raise ValueError("`fitted_on` has a `region` that is not a valid polygon")
        return self

    @classmethod
    def from_score(
        cls, score: RiskScore, measured_by: dict[str, str], endpoint: str, slides: Iterable[SlideIdentity]
    ) -> RiskFile:
        """Serialise `score`. `slides` are all the slides of its training patients."""
        scaler = score.scaling
        return cls(
            format="morphoslide risk score",
            format_version=VERSION,
            measured_by=measured_by,
            endpoint=endpoint,
            indices=[
                WeightedIndex(
                    index=name,
                    log_offset=offset if offset > 0 else None,
                    mean=mean,
                    sd=standard_deviation,
                    weight=weight,
                )
                for name, offset, mean, standard_deviation, weight in zip(
                    scaler.names,
                    scaler.offsets,
                    scaler.means,
                    scaler.standard_deviations,
                    score.weights,
                    strict=True,
                )
                if weight
            ],
            cut=score.threshold,
            covariates=[
                SavedCovariateTerm(
                    column=term.column,
                    category=term.category,
                    alone=alone,
                    with_score=with_score,
                    mean=term.mean,
                    sd=term.sd,
                )
                for term, alone, with_score in zip(
                    score.covariates.terms,
                    score.covariate_coefficients,
                    score.joint_coefficients[:-1],
                    strict=True,
                )
                if term.patient_count is None or term.patient_count >= MIN_CATEGORY_PATIENT_COUNT
            ],
            score_with_covariates=score.joint_coefficients[-1],
            fitted_on=TrainingIdentities.from_slides(slides),
        )

    @classmethod
    def from_path(cls, path: Path) -> RiskFile:
        """Read `path`. Raise InputError if it is invalid, too large, or of an unknown version."""
        if (size_mb := path.stat().st_size / 1e6) > MAX_FILE_MB:
            raise InputError(
                f"{path} has {size_mb:,.0f} MB, and a risk score may have {MAX_FILE_MB} MB at most. "
                "Set `risk_score` to the results/survival/risk_score.json of another study."
            )
        content = path.read_bytes()
        try:
            if _Header.model_validate_json(content).format_version > VERSION:
                raise InputError(f"{path} is from a newer morphoslide. Upgrade it.")
            return cls.model_validate_json(content)
        except ValidationError as error:
            first = error.errors()[0]
            location = ".".join(map(str, first["loc"]))[:100]
            cause = f"`{location}`: {first['msg']}" if location else first["msg"]
            raise InputError(
                f"{path} is damaged, or is not a risk_score.json of morphoslide ({cause}). Copy it again."
            ) from None

    def to_score(self) -> RiskScore:
        import numpy as np

        from morphoslide.statistics.risk_score import CovariateEncoder, CovariateTerm, IndexScaler, RiskScore

        rows = [
            (weighted.log_offset, weighted.mean, weighted.sd, weighted.weight) for weighted in self.indices
        ]
        offsets, means, standard_deviations, weights = np.array(rows, float).reshape(-1, 4).T
        return RiskScore(
            IndexScaler([weighted.index for weighted in self.indices], offsets, means, standard_deviations),
            weights,
            self.cut,
            CovariateEncoder(
                [CovariateTerm(term.column, term.category, term.mean, term.sd) for term in self.covariates]
            ),
            np.array([term.alone for term in self.covariates]),
            np.array([*(term.with_score for term in self.covariates), self.score_with_covariates]),
        )


def _is_valid_region(region: str) -> bool:
    import shapely

    # Other geometry types can nest without limit.
    is_polygon = region.startswith(("POLYGON", "MULTIPOLYGON"))
    return is_polygon and bool(shapely.is_valid(shapely.from_wkt(region, on_invalid="ignore")))
