# Any Python that py-rattler supports. It only fetches the two interpreters below.
PYTHON ?= python3
MAIN_VERSION := $(shell cat .python-version)
# The newest Python for which Ice 3.6.5, and so omero-py, is built.
OMERO_VERSION := 3.12

PIP := -m pip install --quiet --disable-pip-version-check --constraint constraints.txt
PYTEST := -m pytest --numprocesses auto --maxprocesses 4 --dist worksteal
PLUGINS := --editable plugins/prostate-starter --editable plugins/example
REQUIREMENTS := pyproject.toml constraints.txt $(wildcard plugins/*/pyproject.toml)

# The tests start many processes, each of which would compile the source again.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test env lint

# The demo needs only the core, so it does not wait for the extras.
demo: .venv/core-installed
	.venv/bin/slidegrade demo
	@echo "For the slidegrade command in this shell, run: . .venv/bin/activate"

# tests/conftest.py assigns each test to one environment. The second runs even if the first fails.
test: env
	status=0; \
	.venv/bin/python $(PYTEST) --environment main || status=1; \
	.venv-omero/bin/python $(PYTEST) --environment omero || status=1; \
	exit $$status

lint: .venv/installed
	.venv/bin/ruff check .
	.venv/bin/ruff format --check .
	.venv/bin/mypy
	.venv/bin/lint-imports

env: .bootstrap/rattler-installed
	@$(MAKE) --no-print-directory --jobs 2 .venv/installed .venv-omero/installed

.bootstrap/rattler-installed:
	$(PYTHON) -m venv --clear .bootstrap
	.bootstrap/bin/python $(PIP) py-rattler
	touch $@

.bootstrap/python-$(MAIN_VERSION)/installed: | .bootstrap/rattler-installed
	.bootstrap/bin/python .ci/create_env.py $(@D) "python $(MAIN_VERSION).*"
	touch $@

.bootstrap/ice-$(OMERO_VERSION)/installed: | .bootstrap/rattler-installed
	.bootstrap/bin/python .ci/create_env.py $(@D) "python $(OMERO_VERSION).*" "zeroc-ice 3.6.5.*"
	touch $@

.venv/pyvenv.cfg: .bootstrap/python-$(MAIN_VERSION)/installed
	$(<D)/bin/python -m venv --clear .venv

.venv-omero/pyvenv.cfg: .bootstrap/ice-$(OMERO_VERSION)/installed
	$(<D)/bin/python -m venv --clear --system-site-packages .venv-omero

.venv/core-installed: .venv/pyvenv.cfg $(REQUIREMENTS)
	.venv/bin/python $(PIP) --editable .
	touch $@

.venv/installed: .venv/pyvenv.cfg $(REQUIREMENTS)
	.venv/bin/python $(PIP) --editable ".[train,server,cluster,paquo,vsi,isyntax,dev]" $(PLUGINS)
	touch $@ .venv/core-installed

# TensorFlow is installed here, so that its bound on numpy does not hold back .venv.
.venv-omero/installed: .venv-omero/pyvenv.cfg $(REQUIREMENTS)
	.venv-omero/bin/python $(PIP) --editable ".[omero,train,server,cluster,tensorflow,vsi,isyntax,dev]" $(PLUGINS) omero-web
	touch $@
