# make test-pbs PBS_EXEC=/opt/pbs     run the tests on a private cluster, made from that OpenPBS; takes root
# make bench-pbs PBS_EXEC=/opt/pbs    measure there what the hook and the scripts add to a job

PBS_EXEC ?= /opt/pbs
PYTHON_FILES = internal/pbs/setup/hook.py internal/pbs/setup/submit.py integration/pbs/testdata/pbs.py

.PHONY: test-pbs bench-pbs lint-python

test-pbs:
	$(GO) test -count=1 -timeout 40m -parallel 2 -v -run '^TestReal' ./integration/pbs -pbs.exec '$(PBS_EXEC)'

bench-pbs:
	$(GO) test -timeout 40m -v -run '^$$' -bench . -benchtime 1x ./integration/pbs -pbs.exec '$(PBS_EXEC)'

lint-python:
	ruff check --no-cache --config internal/pbs/setup/ruff.toml $(PYTHON_FILES)
	ruff format --no-cache --config internal/pbs/setup/ruff.toml --check $(PYTHON_FILES)
	mypy --strict --cache-dir /dev/null $(PYTHON_FILES)
