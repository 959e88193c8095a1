from morphoslide.workflow.jobs import classify, summarise, survival, tabulate

if study.classifies:

    rule classify:
        """Classify each block or patch."""
        input:
            tissue="results/work/tissue/{slide}.h5",
            cache=get_files(classify, "cache"),
            vectors=get_files(classify, "vectors"),
            model=get_files(classify, "model"),
            fingerprint=get_fingerprint(classify),
        output:
            class_map="results/work/maps/{slide}.h5",
            predictions="results/predictions/{slide}.tsv",
        log:
            "logs/classify/{slide}.log",
        resources:
            mem_mb=request_memory(1000),
            runtime=request_minutes(10),
        params:
            block_px=get_param(classify, "block_px"),
            python=plan.get_python,
        shell:
            "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule summarise:
    """Aggregate a slide's tissue and nuclei, check their quality, and write its exports."""
    input:
        tissue="results/work/tissue/{slide}.h5",
        cache=get_files(summarise, "cache"),
        class_map=get_files(summarise, "class_map"),
        model=get_files(summarise, "model"),
        nuclei=get_files(summarise, "nuclei"),
        region=get_files(summarise, "region"),
        fingerprint=get_fingerprint(summarise),
    output:
        summary="results/work/summaries/{slide}.h5",
        exports=[export.path for export in study.exports.values()],
    log:
        "logs/summarise/{slide}.log",
    resources:
        mem_mb=request_memory(1000),
        runtime=request_minutes(20),
    params:
        index_settings=get_param(summarise, "index_settings"),
        trusted=get_param(summarise, "trusted"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule tabulate:
    """Tabulate the indices of every slide and patient."""
    input:
        summaries=get_files(tabulate, "summaries"),
        model=get_files(tabulate, "model"),
        fingerprint=get_fingerprint(tabulate),
    output:
        slides="results/slides.tsv",
        patients="results/patients.tsv",
        anndata=plan.select_outputs("results/anndata/slides.h5ad", "results/anndata/patients.h5ad"),
    log:
        "logs/tabulate.log",
    resources:
        mem_mb=request_memory(1000),
        runtime=request_minutes(10),
    params:
        roles=get_param(tabulate, "roles"),
        pool_normal=get_param(tabulate, "pool_normal"),
        pool_frozen=get_param(tabulate, "pool_frozen"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule survival:
    """Test each index against the outcomes. Further tables depend on the clinical table's columns."""
    input:
        patients="results/patients.tsv",
        slides="results/slides.tsv",
        clinical=get_files(survival, "clinical", "risk_score"),
        model=get_files(survival, "model"),
        fingerprint=get_fingerprint(survival),
    output:
        cox="results/survival/cox.tsv",
        follow_up="results/survival/patients.tsv",
        columns="results/survival/columns.json",
    log:
        "logs/survival.log",
    resources:
        mem_mb=request_memory(1000),
        runtime=request_minutes(10),
    params:
        survival=get_param(survival, "survival"),
        roles=get_param(survival, "roles"),
        seed=get_param(survival, "seed"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"
