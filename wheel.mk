# The packages, and the checks of them that are too slow for CI. docs/installation.md describes these targets.
CONDA ?= micromamba
WHEEL_TOOLS ?= build/wheel-tools
TORCH ?= torch

TOOLS := $(abspath $(WHEEL_TOOLS))
# PyTorch's own floor. GCC is from conda-forge, which builds it against a C library that old.
GLIBC := 2.28
PLATFORM := manylinux_$(subst .,_,$(GLIBC))_x86_64
PACKAGE_ENV := PYTHONPATH= CMAKE_ARGS= PATH="$(TOOLS)/python/bin:$(TOOLS)/compiler/bin:$$PATH" \
  CC=$(TOOLS)/compiler/bin/x86_64-conda-linux-gnu-gcc CXX=$(TOOLS)/compiler/bin/x86_64-conda-linux-gnu-g++ \
  CMAKE_BUILD_PARALLEL_LEVEL=$(JOBS) \
  $(if $(shell command -v ccache),CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR="$(CURDIR)")

CONDA_CREATE := $(CONDA) create --yes --quiet --override-channels --channel conda-forge --prefix
CHECK_INSTALLS = $(PACKAGE_ENV) python scripts/check_installs.py
NEWEST := $(TOOLS)/newest
PYTEST_NEWEST = PYTHONPATH= PATH="$(NEWEST)/bin:$$PATH" python -m pytest -o pythonpath=tests -n $(JOBS)
# It has what is committed.
GIT_URL := git+file://$(CURDIR)
FRONT_ENDS := narrowgauge.torch narrowgauge.jax narrowgauge.paddle

.PHONY: wheel sdist test-installs test-newest test-orders kernels-cuda12

wheel: $(TOOLS)/.compiler $(TOOLS)/.python ## Build the manylinux wheel into dist. Needs micromamba.
	rm -rf build/unchecked dist/*.whl
	$(PACKAGE_ENV) python -m build --wheel --no-isolation --outdir build/unchecked \
	  -C build-dir=build/wheel -C cmake.define.NARROWGAUGE_PORTABLE=ON
	$(PACKAGE_ENV) auditwheel repair --plat $(PLATFORM) --only-plat --wheel-dir dist build/unchecked/*.whl

sdist: $(TOOLS)/.python ## Build the source package into dist.
	$(PACKAGE_ENV) python -m build --sdist --no-isolation

test-installs: wheel sdist $(TOOLS)/.python3.11 $(TOOLS)/.python3.14 ## Install the packages in clean environments, and train.
	$(CHECK_INSTALLS) $(TOOLS)/python3.11/bin/python 'torch==2.11.*' dist/*.whl $(GIT_URL) dist/*.tar.gz
	$(CHECK_INSTALLS) $(TOOLS)/python3.14/bin/python torch dist/*.whl $(GIT_URL)

# Paddle has no wheel for a later Python.
test-newest: wheel $(TOOLS)/.python3.13 ## Run the Python suites on the wheel, with each framework's newest release.
	$(TOOLS)/python3.13/bin/python -m venv --clear $(NEWEST)
	$(PYTHON) scripts/requirements.py test | PYTHONPATH= xargs -d '\n' $(TOOLS)/python/bin/python -m uv pip install --quiet \
	  --python $(NEWEST) "$$(ls dist/*.whl)[torch]" '$(TORCH)'
	$(PYTEST_NEWEST) --dist loadgroup $(ARGS)
	$(PYTEST_NEWEST) tests/compat

test-orders: build $(call installed,test) ## Load the front ends and the CUDA libraries in every order.
	python -c 'import itertools, sys; [print(*order) for order in itertools.permutations(sys.argv[1:])]' \
	  cuda $(FRONT_ENDS) | xargs -t -L 1 -P $(JOBS) python tests/install/load_in_order.py >/dev/null

# Each architecture under the oldest NVRTC that is accepted for it.
kernels-cuda12: build $(addprefix $(TOOLS)/.nvrtc-,12.6 12.8 12.9) ## Compile every CUDA kernel with CUDA 12's NVRTC.
	$(COMPILE) --target compile_kernels
	$(call compile_under,12.6) sm_80 sm_89 sm_90
	$(call compile_under,12.8) sm_100
	$(call compile_under,12.9) sm_120

compile_under = NARROWGAUGE_LIBRARY_PATH=$(TOOLS)/nvrtc-$(1)/nvidia/cuda_nvrtc/lib \
  NARROWGAUGE_CACHE_DIR=build/kernel-cache build/tests/cpp/compile_kernels

$(TOOLS)/.nvrtc-%:
	$(PIP_INSTALL) --quiet --upgrade --target $(TOOLS)/nvrtc-$* 'nvidia-cuda-nvrtc-cu12==$*.*'
	@touch $@

$(TOOLS)/.python3.%:
	$(CONDA_CREATE) $(TOOLS)/python3.$* 'python=3.$*' 'python_abi=*=*_cp3$*'
	@touch $@

$(TOOLS)/.compiler:
	@command -v $(CONDA) >/dev/null || { echo "$(CONDA) was not found. Install it, or pass CONDA=conda."; exit 1; }
	$(CONDA_CREATE) $(TOOLS)/compiler gxx_impl_linux-64=12.4 sysroot_linux-64=$(GLIBC) patchelf
	@touch $@

$(TOOLS)/.python: pyproject.toml
	test -d $(TOOLS)/python || $(PYTHON) -m venv $(TOOLS)/python
	$(PYTHON) scripts/requirements.py build-system build wheel | PYTHONPATH= xargs -d '\n' $(TOOLS)/python/bin/$(PIP_INSTALL) --quiet
	@touch $@
