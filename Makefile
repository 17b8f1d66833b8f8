PYTHON ?= python3
VENV ?= .venv
TORCH ?= torch==2.13.0
RUN := $(VENV)/bin/python

.PHONY: demo test lint docs install

demo: $(VENV)/.examples
	$(RUN) examples/digits.py

# The workers share cores, so an idle thread must not spin.
test: $(VENV)/.test
	OMP_WAIT_POLICY=PASSIVE $(RUN) -m pytest -n auto --maxprocesses 8 --dist worksteal

lint: $(VENV)/.lint
	$(RUN) -m ruff check .
	$(RUN) -m ruff format --check .
	$(RUN) -m mypy

docs: $(VENV)/.docs
	rm -rf build/manual && mkdir -p build/manual
	cp -r README.md CHANGELOG.md docs examples build/manual
	$(RUN) -m mkdocs build --strict

install: $(VENV)/.test $(VENV)/.lint $(VENV)/.docs

$(RUN):
	$(PYTHON) -m venv $(VENV)

# One stamp for each extra of pyproject.toml.
$(VENV)/.%: pyproject.toml | $(RUN)
	$(RUN) -m pip install --quiet "$(TORCH)" --editable ".[$*]"
	touch $@
