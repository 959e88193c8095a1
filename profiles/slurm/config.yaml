# snakemake --profile profiles/slurm
executor: slurm
jobs: 100
# The maximum for one job.
cores: 4
local-cores: 1
# Each retry requests twice the memory and time.
retries: 2
latency-wait: 60

# If your cluster needs them:
# default-resources:
#   slurm_account: my_account
#   slurm_partition: my_partition

# On a cluster without accounting, where `sacct` fails:
# slurm-status-command: squeue

# Steps that take seconds share a job with those of other slides.
groups:
  detect_tissue: tissue
  label: tissue
  encode: encoding
  classify: results
  summarise: results
  slide_page: results
  map_patterns: patterns
group-components:
  tissue: 16
  encoding: 16
  results: 16
  patterns: 16
