# h5py, fitsio and healpy have no builds for Python 3.15. To choose the interpreter: make PYTHON=/path/to/python
PYTHON_VERSIONS := 3.14 3.13
BIN := .venv/bin
export PATH := $(CURDIR)/$(BIN):$(PATH)

# Prints the version of the interpreter $(1), or nothing if it does not run, as with an inactive pyenv shim.
get_version = $(shell "$(1)" -c 'import sys; print("%d.%d" % sys.version_info[:2])' 2> /dev/null)
is_supported = $(filter $(PYTHON_VERSIONS),$(call get_version,$(1)))
SEARCH_PATH := $(filter-out $(CURDIR)/$(BIN),$(subst :, ,$(PATH))) $(or $(PYENV_ROOT),$(HOME)/.pyenv)/versions/*/bin
CANDIDATES = $(wildcard $(foreach version,$(PYTHON_VERSIONS),$(SEARCH_PATH:%=%/python$(version))))
BASE_PYTHON = $(firstword $(foreach python,$(or $(PYTHON),$(CANDIDATES)),$(if $(call is_supported,$(python)),$(python))))
NO_PYTHON = Python 3.14 or 3.13 is required, and $(if $(PYTHON),$(PYTHON) is neither,neither was found). Install one with \
  `uv python install 3.14`, `pyenv install 3.14` or your package manager, or name it with `make PYTHON=/path/to/python`

# A .venv that is absent, broken or of another Python is made again.
VENV_VERSION := $(and $(wildcard .venv/bin/pip),$(call is_supported,.venv/bin/python))
ifeq ($(if $(PYTHON),$(filter $(call get_version,$(PYTHON)),$(VENV_VERSION)),$(VENV_VERSION)),)
.PHONY: .venv/bin/pip
endif

.PHONY: demo test benchmarks chromium

demo: .venv/installed
	$(BIN)/rrlae demo -o demo

test: .venv/installed chromium
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/pytest -n 2 --dist loadfile

benchmarks: .venv/installed chromium
	$(BIN)/python benchmarks/speed.py

.venv/bin/pip:
	"$(or $(BASE_PYTHON),$(error $(NO_PYTHON)))" -m venv --clear .venv

.venv/installed: .venv/bin/pip setup.cfg pyproject.toml
	$(BIN)/python -m pip install --quiet -e '.[test]'
	touch $@

# For the tests of the report page. Only root can install it: for other users who lack it, those tests skip.
chromium:
	command -v chromium || [ $$(id -u) != 0 ] || \
	  { apt-get update -qq && apt-get install -qq --no-install-recommends chromium > /dev/null; }
