# Every target sets up what it needs, under .venv and .tools.
PYTHON ?= python3
BIN := .venv/bin
READY := .venv/ready
STUBS := wdcp/repository/grpc/stubs
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)

.PHONY: test demo bench lint stubs check-stubs test-programs

test: $(READY) test-programs
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

demo: $(READY)
	$(BIN)/wdcp demo

bench: $(READY)
	$(BIN)/pip install --quiet -r benchmarks/requirements.txt
	$(BIN)/python -m benchmarks.codec
	$(BIN)/python -m benchmarks.load
	$(BIN)/python -m benchmarks.compare $(ARGS)

lint: $(READY)
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

$(READY): pyproject.toml requirements-dev.txt
	$(PYTHON) -m venv .venv
	$(BIN)/pip install --quiet -r requirements-dev.txt -e ".[torch,s3,ray,server]"
	touch $@

# A program, its folder under .tools, and its package on conda-forge.
from_conda = test -x .tools/$(2)/bin/$(1) || test -z "$(CONDA)" || \
	"$(CONDA)" create --quiet --yes --prefix "$(CURDIR)/.tools/$(2)" \
		--override-channels --channel conda-forge $(3) || \
	echo "Could not install $(1)."

# Without conda there are none, and the tests that need one say that they were skipped.
test-programs:
	@$(call from_conda,weed,s3,"seaweedfs>=4.18")
	@$(call from_conda,grpcurl,ops,grpcurl)

# Stubs from newer tools demand the newest grpcio and protobuf from every user. These need
# Python 3.12 or older.
.tools/protoc/ready:
	$(PYTHON) -m venv .tools/protoc
	.tools/protoc/bin/pip install --quiet grpcio-tools==1.62.3 "setuptools<80"
	touch $@

protoc = .tools/protoc/bin/python -m grpc_tools.protoc -I$(STUBS)=proto \
	--python_out=$(1) --pyi_out=$(1) --grpc_python_out=$(1) proto/checkpoints.proto

stubs: .tools/protoc/ready
	$(call protoc,.)

check-stubs: .tools/protoc/ready
	rm -rf .tools/stubs && mkdir .tools/stubs
	$(call protoc,.tools/stubs)
	diff -r -x __init__.py -x __pycache__ .tools/stubs/$(STUBS) $(STUBS)
