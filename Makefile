PYTHON ?= python$(shell cat .python-version)
BIN := .venv/bin
COMPILE := --compile-bytecode
# mypy and import-linter find the root folders only through these links. Nothing else needs them.
LINKS := $(addprefix semiseg/,callbacks configs datamodules lightning_modules)
# The tests start many processes, and each would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: install browser demo test lint pytest

install: .venv/installed | $(LINKS)

$(LINKS):
	ln -s ../$(@F) $@

.venv/installed: setup.cfg pyproject.toml .python-version
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python $(COMPILE) --editable '.[dev]'
	touch $@

demo: install
	$(BIN)/python train.py fit --config quickstart
	$(BIN)/python train.py report runs/quickstart

# The labelling page is tested in Debian's Chromium.
browser:
	command -v chromium || $(if $(filter 0,$(shell id -u)),,sudo) sh -c 'apt-get update -qq && apt-get install -y -qq chromium'

# The tests compile the modules that they import, which are a small part of those installed.
test:
	$(MAKE) --jobs 2 install browser COMPILE=
	$(MAKE) --jobs 2 lint pytest

lint: install
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

pytest: install
	$(BIN)/pytest -q -n 2 --dist worksteal
