rerun-incomplete: true
keep-going: true
scheduler: greedy
# Otherwise it checks the files of every pending job each time that one ends.
scheduler-subsample: 32
# All but the source cache, which Snakemake would keep in a home directory that may not be writable.
shared-fs-usage: [persistence, input-output, software-deployment, software-deployment-cache, sources, storage-local-copies]
# Progress in slides. Without it, Snakemake describes every job.
logger: morphoslide
