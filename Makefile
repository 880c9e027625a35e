# Each target installs what it needs, under .venv and .tools. docs/contributing.md describes them.
PYTHON ?= python3
BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet --constraint constraints.txt
PARALLEL := -n 2 --dist worksteal
PYTEST := $(BIN)/pytest $(PARALLEL)
STUBS := wdcp/repository/grpc/stubs
CONDA := $(shell command -v micromamba || command -v mamba || command -v conda)
CONDA_CREATE := "$(CONDA)" create --quiet --yes --override-channels --channel conda-forge
TEST_TOOLS := pytest pytest-timeout pytest-xdist hypothesis huggingface-hub psutil pyyaml safetensors
OLDEST := .tools/oldest
AZURITE := .tools/azure/node_modules/.bin/azurite-blob
CLOUD_TESTS := $(addprefix tests/repository/,test_contract.py test_stores.py test_clouds.py)
BENCHMARKS := finish staging commits restore slow_link codec optimizers overhead guard orbax \
	boosters zero follow load ranks compare endurance crashes tolerance

.PHONY: demo check test test-extra test-clouds test-all test-oldest gpu-check lint bench stubs \
	check-stubs test-programs test-model
# Two installs into one environment must not overlap.
.NOTPARALLEL:

test: .venv/has-test-tools
	$(PYTEST) --ignore tests/integrations -m "not extra" $(ARGS)
	@echo 'Left out: the tests that need Transformers, Accelerate, Lightning, Keras, DeepSpeed,'
	@echo 'JAX, XGBoost, LightGBM or other libraries, Ray, S3, GCS, Azure or grpcurl, and the huge'
	@echo 'cases. `make test-all` runs them.'

check: lint
	$(PYTEST) --ignore tests/integrations -m "not extra and not slow" $(ARGS)
	@echo 'Left out: the tests marked slow, which `make test` runs, and those marked extra or cloud.'

test-extra: .venv/has-frameworks test-programs test-model
	$(PYTEST) -m extra $(ARGS)

test-clouds: .venv/has-clouds .tools/gcs/ready
	@test -x $(AZURITE) || test -z "$(shell command -v npm)" || npm install --prefix .tools/azure \
		--loglevel error --no-audit --no-fund --ignore-scripts azurite@3.37.0
	$(BIN)/python -m tests.isolated -m pytest --clouds $(CLOUD_TESTS) $(ARGS)

test-all: test test-extra test-clouds

# Two versions of Numba that shared a cache would overwrite each other's kernels.
test-oldest: $(OLDEST)/ready test-programs
	NUMBA_CACHE_DIR="$(abspath $(OLDEST))/numba" \
		$(OLDEST)/bin/pytest $(PARALLEL) @.ci/oldest-tests.txt $(ARGS)

# This installs nothing, because a machine with a GPU may have no network.
gpu-check:
	$(or $(wildcard $(BIN)/python),$(PYTHON)) -m benchmarks.gpu_check $(ARGS)

demo: .venv/has-wdcp
	$(BIN)/wdcp demo

lint: .venv/has-linters
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports --no-cache

bench: $(addprefix bench-,$(BENCHMARKS))

bench-finish: FLAGS := --plot docs/finish.png
bench-slow_link: FLAGS := --transfer
bench-crashes: FLAGS := --kills 150 --seed 1
bench-%: .venv/has-benchmark-tools test-programs
	$(BIN)/python -m benchmarks.$* $(FLAGS) $(ARGS)

.venv/has-wdcp: pyproject.toml constraints.txt
	$(PYTHON) -m venv .venv
	$(INSTALL) -e ".[torch]"
	touch $@

.venv/has-test-tools: .venv/has-wdcp
	$(INSTALL) -e ".[server]" $(TEST_TOOLS)
	touch $@

.venv/has-linters: .venv/has-test-tools
	$(INSTALL) ruff mypy import-linter
	touch $@

.venv/has-frameworks: .venv/has-test-tools
	$(INSTALL) -e ".[server,s3,ray,transformers,accelerate,lightning,keras,jax,lightgbm]" \
		optax flax orbax-checkpoint xgboost-cpu peft tensorflow-cpu \
		torchdata trl bitsandbytes torchao omegaconf h5py attrs pydantic
	DS_ACCELERATOR=cpu $(INSTALL) deepspeed ninja
	touch $@

.venv/has-benchmark-tools: .venv/has-frameworks benchmarks/requirements.txt
	$(INSTALL) -r benchmarks/requirements.txt
	touch $@

.venv/has-clouds: .venv/has-test-tools
	$(INSTALL) -e ".[gcs,azure]"
	touch $@

.tools/gcs/ready: constraints.txt
	$(PYTHON) -m venv .tools/gcs
	.tools/gcs/bin/pip install --quiet --constraint constraints.txt gcp-storage-emulator
	touch $@

$(OLDEST)/ready: pyproject.toml constraints.txt .ci/oldest.py
	$(if $(CONDA),,$(error An old torch for the CPU needs micromamba or mamba or conda))
	mkdir -p $(dir $(OLDEST))
	$(PYTHON) .ci/oldest.py conda > $(OLDEST)-conda.txt
	$(PYTHON) .ci/oldest.py pip torch server s3 > $(OLDEST)-pip.txt
	$(CONDA_CREATE) --prefix "$(abspath $(OLDEST))" --file $(OLDEST)-conda.txt
	$(OLDEST)/bin/pip install --quiet --constraint $(OLDEST)-pip.txt \
		-e ".[torch,server,s3]" $(TEST_TOOLS)
	touch $@

# A program, its folder under .tools, and its package on conda-forge.
from_conda = test -x .tools/$(2)/bin/$(1) || test -z "$(CONDA)" || \
	$(CONDA_CREATE) --prefix "$(CURDIR)/.tools/$(2)" $(3) || \
	echo "Could not install $(1)."

# Without conda there are none, and the tests that need one say that they were skipped.
test-programs:
	@$(call from_conda,weed,s3,"seaweedfs>=4.18")
	@$(call from_conda,grpcurl,ops,grpcurl)

# The tests themselves never contact the Hub. Without the model, the one that needs it is skipped.
test-model: .venv/has-test-tools
	@$(BIN)/hf download --quiet distilbert/distilgpt2 config.json model.safetensors || \
		echo "Could not download distilgpt2."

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
