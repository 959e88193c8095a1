PYTHON ?= python3
UV := .venv-tools/bin/uv
BIN := .venv/bin

.PHONY: install demo test lint

install: .venv/.installed

$(UV):
	$(PYTHON) -m venv .venv-tools
	.venv-tools/bin/python -m pip install --quiet uv

# uv takes the interpreter that .python-version names, and downloads it if the machine has none.
.venv/.installed: pyproject.toml uv.lock .python-version | $(UV)
	$(UV) sync --quiet --frozen --compile-bytecode
	touch $@

demo: install
	test -d demo || $(BIN)/morphoslide demo demo
	$(BIN)/snakemake --cores 2 --directory demo
	@echo "The demo is synthetic. Its report: demo/results/report/index.html"

test: install
	$(BIN)/pytest --numprocesses 2 --dist loadfile

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/snakefmt --check Snakefile rules
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache
