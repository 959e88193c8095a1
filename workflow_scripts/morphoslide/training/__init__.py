"""Training of the bundled networks and the reference library. The networks need the `training` extra."""
