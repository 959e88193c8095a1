from snakemake.utils import min_version

min_version("9.20")

import os

from morphoslide.workflow.plan import Plan, request_memory, request_minutes

if os.path.exists("config/config.yaml"):

    configfile: "config/config.yaml"


# Each rule runs the `Job` of the module of the same name in morphoslide.workflow.jobs. The job's fields,
# which include the rule's paths and `params`, reach the command in the JSON file `input.fingerprint`.
plan = Plan(config, workflow)
study = plan.study
get_files = plan.get_files
get_param = plan.get_param
get_fingerprint = plan.get_fingerprint


onstart:
    plan.prepare_local_execution()


wildcard_constraints:
    slide="[^/]+",
    segmenter="[a-z]+",
    grid="[a-z]+",


rule all:
    """Build every result that the study's inputs allow."""
    input:
        plan.get_target_files("all"),
        "results/summary.txt",


include: "rules/targets.smk"
include: "rules/slides.smk"
include: "rules/model.smk"
include: "rules/cohort.smk"
include: "rules/patterns.smk"
include: "rules/report.smk"
