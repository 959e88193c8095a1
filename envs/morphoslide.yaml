# The environment to launch Snakemake from:  conda env create --file envs/morphoslide.yaml
# pyproject.toml is the one list of libraries, so pip installs them with this checkout.
name: morphoslide
channels:
  - conda-forge
dependencies:
  - python=3.14
  # A dependency of Snakemake that PyPI has no wheel of.
  - immutables
  - pip
  - pip:
      - ..
