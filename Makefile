PYTHON ?= python3
PYTHON38 ?= python3.8
CONDA ?= micromamba
VENV := .venv
CONSTRAINTS := constraints.txt
BIN := $(VENV)/bin
READY := $(VENV)/.ready

.PHONY: train test lint docs setup setup-unity setup-py38

train: $(READY)
	$(BIN)/marl train $(ARGS)

test: $(READY)
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

# The manual as a site, in build/site. A broken link or anchor fails it.
docs: $(READY)
	$(BIN)/mkdocs build --strict

setup: $(READY)

# An interpreter for task=unity. mlagents-envs takes no Python after 3.10.12, which conda-forge has.
setup-unity: .venv-unity/.ready

.venv-unity/.ready:
	$(CONDA) create --yes --quiet --prefix "$(CURDIR)/.venv-unity" --override-channels --channel conda-forge python=3.10.12 pip
	@# Its own limit on grpcio allows no version that has a wheel for Apple Silicon.
	.venv-unity/bin/python -m pip install --quiet --no-deps mlagents-envs==1.1.0
	.venv-unity/bin/python -m pip install --quiet --no-warn-conflicts grpcio==1.53.2 "protobuf<3.21" "numpy<1.24" pillow \
		pettingzoo==1.15.0
	touch $@

# The oldest interpreter that task.python takes, for its tests.
setup-py38: .venv-py38/.ready

.venv-py38/.ready:
	$(PYTHON38) -m venv .venv-py38
	.venv-py38/bin/python -m pip install --quiet "numpy<2" pettingzoo==1.24.3
	touch $@

# Such as test-oldest: the same, with the oldest version of every dependency.
%-oldest:
	$(MAKE) $* VENV=.venv-oldest CONSTRAINTS=constraints-oldest.txt

$(READY): pyproject.toml $(CONSTRAINTS)
	$(PYTHON) -m venv $(VENV)
	$(BIN)/pip install --no-compile --constraint $(CONSTRAINTS) --editable ".[all]"
	@# On all cores, unlike pip. Some packages ship files for other versions of Python, which fail.
	$(BIN)/python -W ignore -m compileall -qq -j 0 -x '/tests/' $(VENV)/lib || true
	touch $@
