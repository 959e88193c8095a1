"""Errors caused by the user's data. Any other exception is a bug, and fails the job."""

MAX_UNREADABLE_FRACTION = 0.2


class InputError(ValueError):
    """An input is invalid. The message names the cause and is shown without a traceback."""


class SlideError(InputError):
    """One slide cannot be analysed. The message becomes its reason in slides.tsv."""


class UnreadableRegionError(SlideError):
    """Part of a slide cannot be decoded. The rest of it can still be read."""


def build_annotated_slide_error(slide_id: str, reason: str) -> InputError:
    """Return the error for an annotated slide that is unusable for `reason`.

    Skipping the slide would silently change the model, and with it every slide's result.
    """
    return InputError(
        f"Slide {slide_id} has an annotation but cannot be used: {reason} "
        "Fix it, or give a reason in the sheet's `exclude` column to train without it."
    )


def require_mostly_readable(unreadable_area: float, total_area: float) -> None:
    """Raise SlideError if `unreadable_area` is so much of `total_area` that the rest is unrepresentative."""
    if unreadable_area > MAX_UNREADABLE_FRACTION * total_area:
        raise SlideError(
            f"{unreadable_area / total_area:.0%} of the tissue is lost to tiles that cannot be decoded."
        )


def raise_problems(problems: list[str]) -> None:
    """Raise one InputError with a line for each of `problems`, if there are any."""
    if problems:
        raise InputError("\n".join(problems))
