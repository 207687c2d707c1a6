# Needs Python 3.11 or later and a C++20 compiler. All else is installed from PyPI into .venv.
# To use an environment of your own, pass VENV=folder: nothing is installed into it.
PYTHON ?= python3
JOBS ?= $(shell nproc)
CASES ?= 2000

ifeq ($(origin VENV),undefined)
VENV := .venv
installed = $(VENV)/.installed-$(1)
endif

BIN := $(abspath $(VENV))/bin
export PATH := $(BIN):$(PATH)
export PYTHONPATH := $(CURDIR)/python$(if $(PYTHONPATH),:$(PYTHONPATH))

PIP_INSTALL := python -m pip install --disable-pip-version-check --no-compile
# CI runs several targets at once, and Ninja wants its folder to itself.
COMPILE := flock build cmake --build build -j $(JOBS)
C_FILES = $(shell find include src examples tests -regex '.*\.\(c\|cpp\|cu\|cuh\|h\)')

# Racecheck itself faults in cuBLAS's Hopper kernels when it is told to skip them, and otherwise reports hazards in
# them. Our fused kernels only run beside those, so for these it checks all kernels, and ours must not be named.
FUSED_TESTS := tests/torch/test_large_products.py tests/torch/test_query_sums.py
CUBLAS_TESTS := $(wildcard tests/ops/test_gemm*.py) tests/torch/test_layer_shapes.py tests/torch/test_hyena_layer.py \
  tests/torch/test_cached_layers.py tests/optimizers/test_muon.py tests/torch/test_grouped_linear_weights.py \
  tests/torch/test_ops_fusion.py $(FUSED_TESTS) tests/torch/test_debug.py tests/torch/test_fp8_mha.py \
  tests/properties/test_products.py tests/properties/test_layers.py tests/properties/test_steps.py \
  tests/distributed/test_context_parallel_attention.py tests/distributed/test_context_parallel_hyena.py
KERNEL_TESTS := $(filter-out $(CUBLAS_TESTS) %huge_tensors.py %_bench.py,$(wildcard tests/ops/test_*.py tests/conv/test_*.py \
  tests/attention/test_*.py tests/properties/test_*.py tests/optimizers/test_adam*.py tests/optimizers/test_multi_tensor*.py \
  $(patsubst %,tests/torch/test_%.py,attention cross_entropy padding permutation router)))
# With a host backtrace, a launch waits while it holds a lock of the driver's, and Python's threads deadlock.
SANITIZER := compute-sanitizer --show-backtrace device
# One process a file, since compute-sanitizer hangs on pytest's workers. PyTorch's allocator would hide overruns.
sanitize = printf '%s\n' $(2) | PYTORCH_NO_CUDA_MEMORY_CACHING=1 xargs -P $(or $(3),$(JOBS)) -n 1 $(SANITIZER) \
  --tool $(1) --kernel-name kns=_ZN2ng --error-exitcode 1 python -m pytest -q -m "gpu and not huge"
# Synccheck aborts a kernel when its table of barriers overflows, as our Hopper products make it. A table that is large
# enough takes tens of gigabytes, so their files run one at a time. Files that capture graphs have no room for one.
GROUPED_TESTS := tests/ops/test_grouped_gemm.py tests/torch/test_grouped_linear_weights.py
synccheck = $(call sanitize,synccheck --num-cuda-barriers $(1),$(2),1)

.PHONY: help demo bench test test-cpp test-python test-properties test-compat test-clients sanitize kernels lint format build clean
.DELETE_ON_ERROR:
.NOTPARALLEL:

help: ## List the targets.
	@awk -F ':.*## ' '/^[a-z0-9-]+:.*## / { printf "make %-15s %s\n", $$1, $$2 }' $(MAKEFILE_LIST)

demo: build ## Train a small model in FP8. ARGS go to `narrowgauge train`.
	python -m narrowgauge train $(ARGS)

bench: build ## Time the kernels and layers. ARGS go to `narrowgauge bench`.
	python -m narrowgauge bench $(ARGS)

test: test-python test-compat test-cpp ## Run all tests, on the GPU too if there is one.

test-cpp: build ## Run the tests of the core and the runtime, also under ASan and UBSan. Needs GoogleTest.
	$(COMPILE) --target run_cpp_tests

test-python: build $(call installed,test) ## Run pytest, with ARGS.
	python -m pytest -n $(JOBS) --dist loadgroup $(ARGS)

test-properties: build $(call installed,test) ## Run the property tests at length, on CASES cases each.
	NARROWGAUGE_TEST_CASES=$(CASES) python -m pytest -n $(JOBS) tests/properties --timeout=0 $(ARGS)

test-compat: build $(call installed,test) ## Test the import paths of the libraries that narrowgauge replaces.
	python -m pytest -n $(JOBS) tests/compat $(ARGS)

test-clients: build $(call installed,test) $(call installed,clients) $(call installed,clients-alone) ## Run Megatron and other real clients on those paths.
	python -m pytest -n $(JOBS) --dist loadfile tests/clients $(ARGS)

sanitize: build $(call installed,test) ## Run the kernel tests under compute-sanitizer. Needs a GPU and the toolkit.
	$(call sanitize,memcheck,$(KERNEL_TESTS) $(CUBLAS_TESTS))
	$(call sanitize,synccheck,$(filter-out $(GROUPED_TESTS) $(FUSED_TESTS),$(KERNEL_TESTS) $(CUBLAS_TESTS)))
	$(call synccheck,4096,$(GROUPED_TESTS))
	$(call synccheck,65536,$(FUSED_TESTS))
	$(call sanitize,racecheck,$(KERNEL_TESTS))
	$(SANITIZER) --tool racecheck --print-limit 0 --log-file build/racecheck.log \
	  python -m pytest -q -m gpu $(FUSED_TESTS)
	! grep 'ng::' build/racecheck.log

kernels: build ## Compile every CUDA kernel for every architecture. Needs no GPU.
	$(COMPILE) --target compile_kernels
	NARROWGAUGE_CACHE_DIR=build/kernel-cache build/tests/cpp/compile_kernels

lint: build/build.ninja $(call installed,lint) ## Check formatting, lint rules, types, and that dependencies point one way.
	@echo clang-format && clang-format --dry-run --Werror $(C_FILES)
	ruff format --check
	ruff check
	python scripts/includes.py
	lint-imports --no-cache
	$(COMPILE) --target files_alone  # Also lists new files for clang-tidy.
	mypy & python scripts/tidy.py build $(JOBS); tidied=$$?; wait $$! && exit $$tidied

format: $(call installed,lint) ## Format all code.
	@echo clang-format && clang-format -i $(C_FILES)
	ruff check --select I --fix
	ruff format

build: build/build.ninja ## Build the library into python/narrowgauge.
	$(COMPILE)
	cmake --install build --prefix python >/dev/null

clean: ## Remove what was built, but not .venv.
	rm -rf build python/narrowgauge/lib python/narrowgauge/include

build/build.ninja: $(call installed,build)
	cmake -S . -B build -G Ninja -U '*_HEADERS' -DPython_EXECUTABLE="$(BIN)/python" \
	  $(if $(shell command -v ccache),-DCMAKE_CXX_COMPILER_LAUNCHER=ccache) $(CMAKE_ARGS)
	@touch $@

include wheel.mk

ifdef installed
$(VENV)/.created:
	@$(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit( \
	  f"{sys.executable} is Python {sys.version.split()[0]}. Pass PYTHON= a Python 3.11 or later.")'
	$(PYTHON) -m venv $(VENV)
	@touch $@

# PyTorch goes first: it pins NVIDIA's wheels, and the build then finds most of its own needs met.
# The editable install keeps its path and loses its import hook, which would overrule PYTHONPATH for every
# other checkout that shares this environment.
$(VENV)/.installed-build: pyproject.toml $(VENV)/.created
	python scripts/requirements.py dependencies torch | xargs -d '\n' $(PIP_INSTALL)
	python scripts/requirements.py build-system build | xargs -d '\n' $(PIP_INSTALL)
	$(PIP_INSTALL) --no-deps --no-build-isolation --editable . \
	  --config-settings wheel.cmake=false --config-settings editable.mode=inplace
	sed -i '/^import /d' $(VENV)/lib/python*/site-packages/*narrowgauge*.pth
	@touch $@

$(VENV)/.installed-clients-alone: private PIP_INSTALL += --no-deps
$(VENV)/.installed-%: $(VENV)/.installed-build
	python scripts/requirements.py $* | xargs -d '\n' $(PIP_INSTALL)
	@touch $@
endif
