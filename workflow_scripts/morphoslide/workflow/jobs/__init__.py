"""One module per rule, each with a `Job` whose fields determine its result.

The Snakefile imports them all, so each imports its libraries inside `run`.
"""
