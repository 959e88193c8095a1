"""The indices, and the additive totals that they are computed from."""
