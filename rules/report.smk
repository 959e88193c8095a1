from morphoslide.workflow.jobs import finish, model_pictures, report, slide_page


rule slide_page:
    """Write one slide's page, with its maps and crops."""
    input:
        slide=get_files(slide_page, "slide"),
        tissue="results/work/tissue/{slide}.h5",
        cache=get_files(slide_page, "cache"),
        summary="results/work/summaries/{slide}.h5",
        class_map=get_files(slide_page, "class_map"),
        labels=get_files(slide_page, "labels"),
        held_out=get_files(slide_page, "held_out"),
        fingerprint=get_fingerprint(slide_page),
    output:
        output_directory=directory("results/report/slides/{slide}"),
    log:
        "logs/slide_page/{slide}.log",
    resources:
        mem_mb=request_memory(1000),
        runtime=request_minutes(10),
    params:
        block_px=get_param(slide_page, "block_px"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule model_pictures:
    """Save images of the worst held-out errors, and of each class's most influential nuclei."""
    input:
        training_files=get_files(model_pictures, "training_files"),
        held_out="results/evaluation/held_out.tsv",
        model=get_files(model_pictures, "model"),
        fingerprint=get_fingerprint(model_pictures),
    output:
        output_directory=directory("results/report/model"),
    log:
        "logs/model_pictures.log",
    resources:
        mem_mb=request_memory(2000),
        runtime=request_minutes(10),
    params:
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule report:
    """Write the cohort and model pages, with their figures."""
    input:
        slides=get_files(report, "slides"),
        pages=get_files(report, "pages"),
        survival=get_files(report, "survival"),
        model=get_files(report, "model"),
        training=get_files(report, "training"),
        evaluation=get_files(report, "evaluation"),
        patterns=get_files(report, "patterns"),
        type_scores=get_files(report, "type_scores"),
        pictures=get_files(report, "pictures"),
        fingerprint=get_fingerprint(report),
    output:
        page="results/report/index.html",
        other_pages=plan.select_outputs("results/report/model.html", "results/report/patterns.html"),
        figures=directory("results/report/figures"),
        assets=directory("results/report/assets"),
    log:
        "logs/report.log",
    resources:
        mem_mb=request_memory(1000),
        runtime=request_minutes(10),
    params:
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule finish:
    """Move outdated results, and print a summary of the run."""
    input:
        results=plan.get_target_files("all"),
        fingerprint=get_fingerprint(finish),
    output:
        summary="results/summary.txt",
    log:
        "logs/finish.log",
    localrule: True
    resources:
        mem_mb=request_memory(100),
        runtime=request_minutes(1),
    params:
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"
