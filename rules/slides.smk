from morphoslide.workflow.jobs import (
    describe_examples,
    describe_patches,
    detect_tissue,
    label,
    segment,
    segment_examples,
)


rule detect_tissue:
    """Detect usable tissue, artefacts and stain, and check the pixel size."""
    input:
        slide=get_files(detect_tissue, "slide"),
        network=get_files(detect_tissue, "network"),
        mask=get_files(detect_tissue, "mask"),
        imported=get_files(detect_tissue, "imported"),
        fingerprint=get_fingerprint(detect_tissue),
    output:
        tissue="results/work/tissue/{slide}.h5",
    log:
        "logs/detect_tissue/{slide}.log",
    resources:
        mem_mb=request_memory(1000),
        runtime=request_minutes(20),
    params:
        qupath_crops=get_param(detect_tissue, "qupath_crops"),
        annotated=plan.get_annotated_flag,
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} {params.annotated} "
        "--threads {threads} --log {log:q}"


rule segment:
    """Read the full-resolution pixels once, and cache the nuclei, patches and blocks."""
    input:
        slide=get_files(segment, "slide"),
        tissue="results/work/tissue/{slide}.h5",
        weights=get_files(segment, "segmentation"),
        imported=get_files(segment, "imported"),
        fingerprint=get_fingerprint(segment),
    output:
        nuclei="results/nuclei/{segmenter}/{slide}.h5",
    log:
        "logs/segment/{segmenter}/{slide}.log",
    threads: plan.count_threads(len(study.slides))
    resources:
        mem_mb=request_memory(800, 300),
        runtime=request_minutes(60),
    params:
        mpp=get_param(segment, "segmentation.mpp"),
        block_px=get_param(segment, "block_px"),
        annotated=plan.get_annotated_flag,
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} {params.annotated} "
        "--threads {threads} --log {log:q}"


rule segment_examples:
    """Segment and measure all example images."""
    input:
        images=get_files(segment_examples, "images"),
        weights=get_files(segment_examples, "segmentation"),
        fingerprint=get_fingerprint(segment_examples),
    output:
        nuclei="results/work/examples/nuclei/{segmenter}.h5",
    log:
        "logs/segment_examples/{segmenter}.log",
    threads: plan.count_threads()
    resources:
        mem_mb=request_memory(800, 300),
        runtime=request_minutes(60),
    params:
        mpp=get_param(segment_examples, "segmentation.mpp"),
        block_px=get_param(segment_examples, "block_px"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule describe_patches:
    """Compute the 14 features of every 40 um patch."""
    input:
        slide=get_files(describe_patches, "slide"),
        network=get_files(describe_patches, "network"),
        tissue="results/work/tissue/{slide}.h5",
        fingerprint=get_fingerprint(describe_patches),
    output:
        patches="results/patches/{slide}.h5",
    log:
        "logs/describe_patches/{slide}.log",
    threads: plan.count_threads(len(study.slides))
    resources:
        mem_mb=request_memory(600, 200),
        runtime=request_minutes(30),
    params:
        annotated=plan.get_annotated_flag,
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} {params.annotated} "
        "--threads {threads} --log {log:q}"


rule describe_examples:
    """Compute the patch features of all example images."""
    input:
        images=get_files(describe_examples, "images"),
        fingerprint=get_fingerprint(describe_examples),
    output:
        patches="results/work/examples/patches.h5",
    log:
        "logs/describe_examples.log",
    threads: plan.count_threads()
    resources:
        mem_mb=request_memory(600, 200),
        runtime=request_minutes(30),
    params:
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule label:
    """Measure each class's annotated area in each block or patch."""
    input:
        annotation=get_files(label, "annotation"),
        tissue="results/work/tissue/{slide}.h5",
        fingerprint=get_fingerprint(label),
    output:
        labels="results/work/labels/{grid}/{slide}.h5",
    log:
        "logs/label/{grid}/{slide}.log",
    resources:
        mem_mb=request_memory(1000),
        runtime=request_minutes(10),
    params:
        mpp=get_param(label, "mpp"),
        side_px=get_param(label, "side_px"),
        classes=get_param(label, "classes"),
        trusted=get_param(label, "trusted"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"
