rule nuclei:
    """Build the nuclei cache of every slide."""
    input:
        plan.get_target_files("nuclei"),


rule model:
    """Build results/model.h5."""
    input:
        plan.get_target_files("model"),


rule evaluate:
    """Build the cross-validated scores of the configured method."""
    input:
        plan.get_target_files("evaluate"),


rule experiments:
    """Build the papers' comparisons on this study's labels."""
    input:
        plan.get_target_files("experiments"),
