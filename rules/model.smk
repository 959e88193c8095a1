from morphoslide.workflow.jobs import (
    compare_methods,
    compare_patch_methods,
    cross_validate,
    dictionary,
    encode,
    score_types,
    train,
)


rule dictionary:
    """Fit the dictionary on the nuclei of all annotated slides and example images."""
    input:
        nuclei=get_files(dictionary, "slides", "examples"),
        fingerprint=get_fingerprint(dictionary),
    output:
        dictionary="results/work/dictionary.h5",
    log:
        "logs/dictionary.log",
    resources:
        mem_mb=request_memory(1000),
        runtime=request_minutes(20),
    params:
        hyperparameters=get_param(dictionary, "hyperparameters"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule encode:
    """Encode each block as one vector."""
    input:
        cache=get_files(encode, "cache"),
        dictionary=get_files(encode, "dictionary"),
        fingerprint=get_fingerprint(encode),
    output:
        vectors="results/work/encoded/{slide}.h5",
    log:
        "logs/encode/{slide}.log",
    threads: plan.count_threads(len(study.slides))
    resources:
        mem_mb=request_memory(500, 100),
        runtime=request_minutes(20),
    params:
        method=get_param(encode, "method"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


if study.makes_model:

    rule train:
        """Fit the tissue and cell type classifiers, and save the model."""
        input:
            training_files=get_files(train, "training_files"),
            point_files=get_files(train, "point_files"),
            dictionary=get_files(train, "dictionary"),
            fingerprint=get_fingerprint(train),
        output:
            model="results/model.h5",
            training="results/training.tsv",
        log:
            "logs/train.log",
        resources:
            mem_mb=request_memory(6000),
            runtime=request_minutes(60),
        params:
            hyperparameters=get_param(train, "hyperparameters"),
            python=plan.get_python,
        shell:
            "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule cross_validate:
    """Score the tissue classifier on held-out patients."""
    input:
        training_files=get_files(cross_validate, "training_files"),
        model=get_files(cross_validate, "model"),
        tissue=get_files(cross_validate, "tissue"),
        fingerprint=get_fingerprint(cross_validate),
    output:
        tables=expand(
            "results/evaluation/{table}.tsv",
            table=["scores", "held_out", "recall", "confusion", "calibration", "composition", "shares"],
        ),
        maps=directory("results/work/held_out"),
    log:
        "logs/cross_validate.log",
    threads: plan.count_threads()
    resources:
        mem_mb=request_memory(6000, 500),
        runtime=request_minutes(120),
    params:
        hyperparameters=get_param(cross_validate, "hyperparameters"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule score_types:
    """Score the cell type classifier on held-out patients."""
    input:
        point_files=get_files(score_types, "point_files"),
        model=get_files(score_types, "model"),
        fingerprint=get_fingerprint(score_types),
    output:
        scores="results/cell_types.tsv",
    log:
        "logs/score_types.log",
    resources:
        mem_mb=request_memory(2000),
        runtime=request_minutes(20),
    params:
        seed=get_param(score_types, "seed"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule compare_methods:
    """Run the morphometric-context paper's comparison."""
    input:
        training_files=get_files(compare_methods, "training_files"),
        fingerprint=get_fingerprint(compare_methods),
    output:
        scores="results/experiments/scores.tsv",
        runs="results/experiments/runs.tsv",
        plot="results/experiments/methods.svg",
    log:
        "logs/compare_methods.log",
    threads: plan.count_threads()
    resources:
        mem_mb=request_memory(8000, 500),
        runtime=request_minutes(720),
    params:
        hyperparameters=get_param(compare_methods, "hyperparameters"),
        experiments=get_param(compare_methods, "experiments"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"


rule compare_patch_methods:
    """Run the patch paper's comparison."""
    input:
        training_files=get_files(compare_patch_methods, "training_files"),
        fingerprint=get_fingerprint(compare_patch_methods),
    output:
        scores="results/experiments/patches.tsv",
    log:
        "logs/compare_patch_methods.log",
    threads: plan.count_threads()
    resources:
        mem_mb=request_memory(2000, 500),
        runtime=request_minutes(240),
    params:
        hyperparameters=get_param(compare_patch_methods, "hyperparameters"),
        methods=get_param(compare_patch_methods, "methods"),
        class_subsets=get_param(compare_patch_methods, "class_subsets"),
        python=plan.get_python,
    shell:
        "{params.python} -m morphoslide.workflow {input.fingerprint:q} --threads {threads} --log {log:q}"
