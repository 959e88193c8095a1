"""The location of the workflow files, which each study's Snakefile imports."""
