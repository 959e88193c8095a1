# Every key is optional, and shown with its default or an example. Relative paths start at the study directory.
# `snakemake --config KEY=VALUE` overrides this file.

# The slide sheet (TSV, CSV or xlsx). It needs a `path` column, and may have `slide_id`, `patient_id`,
# `annotation`, `mpp`, `mask`, `nuclei`, `export_region`, `exclude` and `trusted`.
# Other columns are carried into results/slides.tsv.
# slides: config/slides.tsv

# Labelled images, instead of annotations or beside them: `path`, `label`, `mpp`, and optionally `patient_id`.
# Its paths start at the table's own directory.
# examples: examples/examples.tsv

# A model file to apply. Nothing is trained, and the model's settings replace the defaults.
# Annotations in the sheet then score it.
# model: ../training-study/results/model.h5

# A table with one row per patient, to test the composition against.
# clinical: config/clinical.tsv

# Its columns, where they are not those of TCGA-CDR or cBioPortal. `outcome` is a yes/no column.
# `indices` are those to test, by the names in docs/indices.md; * stands for any text.
# `own_indices` are numeric columns to test likewise, `groups` columns to compare the indices between, and
# `endpoints` further times and events.
# survival:
#   patient: patient_id
#   time: days
#   event: died
#   event_codes: [1]              # the codes of `event`, unless its name says that 1 is the event
#   censored_codes: [0, 2]
#   start_date: diagnosis_date    # if `time` holds dates
#   time_is_duration: true        # if it only seems to
#   last_contact: last_seen       # the time of patients without the event, if `time` is empty for them
#   date_order: dmy               # or mdy or ymd, if no date settles it
#   covariates: [age]
#   missing_codes: {age: [999]}   # by column: codes for a missing value,
#   valid_values: {nodes: [99]}   # and real values that resemble one
#   outcome: responded
#   outcome_yes_codes: [1]        # as `event_codes`, for `outcome`
#   outcome_no_codes: [0]
#   indices: [primary]
#   own_indices: [ki67]
#   strata: [site]                # of this table or the slide sheet; by default the sheet's site, and [] for none
#   groups: [grade]
#   endpoints:
#     relapse: {time: months_free, event: relapsed}

# Another study's risk score, to validate with nothing refitted. `model` must be that study's.
# risk_score: risk_score.json

# unet, mrgc, srcd or otgr; or imported, to measure the nuclei named in the sheet's `nuclei` column.
# segmenter: unet

# Your own network weights (unet) or reference library (mrgc, srcd).
# segmenter_file: weights.onnx

# Microns per pixel of the analysis (0.1 to 1), and the side of a block in those pixels (64 to 4000).
# mpp: 0.5
# block_px: 1000

# On 20 um patches: fine.
# On blocks: context, smlspm or mkspm.
# On 40 um patches: patch-sparse, patch-kda, patch-svm-linear, patch-svm-quadratic, patch-svm-rbf or
# patch-svm-poly.
# For `evaluate` and `experiments` only: scspm, kspm or ctspm.
# method: fine

# Atoms in the dictionary of the methods on blocks (2 to 4096).
# dictionary_size: 256

# How smlspm and scspm pool sparse codes: max, abs or sqrt.
# pooling: max

# Lambda in |x - zD|^2 + lambda |z|.
# sparsity: 0.15

# How patch-sparse keeps the classes' dictionaries apart: removal of shared atoms, or a penalty.
# incoherence: removal

# Seeds every sample, dictionary and split.
# seed: 0

# Renames classes, and so joins them; a new name that ends in * drops the class. Letter case never matters.
# A key that no annotation, example or model has is an error. It also names the patterns of a `model`.
# classes:
#   Tumour: Tumor
#   exclusion: Ignore*    # cuts these regions out of the others

# The classes that the indices take for tumour and stroma, if they have other names; and how far the margin reaches to
# each side of the tumour's border (20 to 2000).
# tumour_class: carcinoma
# stroma_class: desmoplasia
# margin_um: 100

# Renames the cell types of point annotations and of imported nuclei, as `classes` does for regions.
# cell_types:
#   TIL: lymphocyte

# What the sheet's own words for `sample_type` and `preparation` mean: tumour, normal, fixed or frozen.
# sample_words:
#   benign: normal

# Whether a patient's indices include their normal-tissue slides, and frozen slides beside fixed ones.
# pool_normal: false
# pool_frozen: false

# Whether your QuPath crops slides to their scan bounds, as it does by default. Unset, each file's frame is found
# from the tissue, and the run stops if that cannot tell. GeoJSON on a CZI file with several scenes requires false.
# qupath_crops: true

# Also write each slide's nuclei for QuPath, to results/qupath/nuclei/. These files are large.
# export_nuclei: false

# Also write the tables and each slide's nuclei as AnnData, to results/anndata/. It needs the `anndata` extra.
# export_anndata: false

# The grid of `snakemake experiments`. An empty `methods` or `patch_methods` skips that paper's part.
# `training_sizes` are blocks per class. `patch_classes` lists subsets of classes to compare besides all.
# experiments:
#   methods: [smlspm, mkspm, scspm, kspm, ctspm]
#   dictionary_sizes: [256, 512, 1024]
#   training_sizes: [40, 80, 160]
#   repeats: 10
#   segmenters: [mrgc, srcd, otgr]
#   poolings: [max, abs, sqrt]
#   patch_methods: [patch-sparse, patch-kda, patch-svm-linear, patch-svm-quadratic, patch-svm-rbf, patch-svm-poly]
#   patch_classes: []
