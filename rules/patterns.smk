from morphoslide.workflow.jobs import find_patterns, map_patterns, suggest


rule find_patterns:
    """Cluster the cohort's patches into tissue patterns, and save them as a model."""
    input:
        slides=get_files(find_patterns, "caches", "summaries"),
        weights=get_files(find_patterns, "segmentation"),
        fingerprint=get_fingerprint(find_patterns),
    output:
        patterns="results/patterns.h5",
    log:
        "logs/find_patterns.log",
    resources:
        mem_mb=request_memory(2000),
        runtime=request_minutes(60),
    params:
        block_px=get_param(find_patterns, "block_px"),
        seed=get_param(find_patterns, "seed"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule map_patterns:
    """Map the patterns on one slide, and save a crop of each."""
    input:
        slide=get_files(map_patterns, "slide", "tissue", "cache", "summary"),
        patterns="results/patterns.h5",
        fingerprint=get_fingerprint(map_patterns),
    output:
        map="results/patterns/{slide}.ome.tif",
        output_directory=directory("results/report/patterns/{slide}"),
    log:
        "logs/map_patterns/{slide}.log",
    resources:
        mem_mb=request_memory(1000),
        runtime=request_minutes(10),
    params:
        block_px=get_param(map_patterns, "block_px"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule suggest:
    """Export regions to annotate, for QuPath."""
    input:
        candidates=get_files(suggest, "slides"),
        fingerprint=get_fingerprint(suggest),
    output:
        output_directory=directory("results/qupath/suggested"),
    log:
        "logs/suggest.log",
    resources:
        mem_mb=request_memory(1000),
        runtime=request_minutes(10),
    params:
        qupath_crops=get_param(suggest, "qupath_crops"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"
