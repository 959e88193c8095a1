"""Planning, fingerprints and the job runner. Snakemake imports this package."""
