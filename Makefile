# `make demo` and `make test` install all that they need under .venv/ and .tools/.

PYTHON ?= python3
TORCH ?= torch==2.13.0
CONDA ?= $(shell command -v micromamba || command -v mamba || command -v conda)
PYTEST_FLAGS ?=
MACHINE ?= $(shell uname -m)
# A checkout of github.com/tinygrad/tinygrad at a9069c177a9d, whose emulator executes AMD's ALU instructions.
TINYGRAD ?=

# The ends of the ranges that the manual promises. `rm -r .tools/torch-newest` makes way for a later release.
TORCH_lowest ?= torch==2.9.0
TORCH_newest ?= torch
EXTRAS_lowest := test
EXTRAS_newest := test,test-models
NVRTC_LOWEST := nvidia-cuda-nvrtc-cu12==12.4.127
# comgr holds the compiler that hiprtc calls. conda-forge's hiprtc 6.0 and comgr 6.1 both abort on any
# program, so the two are paired across releases.
COMGR_LOWEST := rocm-comgr=6.0.2
HIPRTC_LOWEST := hip-runtime-amd=6.1.0

BIN := .venv/bin
INSTALL := install --quiet --disable-pip-version-check

# The tests' packages are installed uncompiled, so Python must be free to keep the bytecode of what they import.
unexport PYTHONDONTWRITEBYTECODE

# ROCm exists only for x86-64. Elsewhere the tests that need it are skipped.
if_rocm = $(if $(filter x86_64,$(MACHINE)),$(1))

.PHONY: test-torch-lowest test-torch-newest test-nvrtc12 test-rocm6 test-emulator
.PHONY: demo test test-full test-gpu test-sanitizer lint tools clean

demo: .venv/.minimal
	$(BIN)/python examples/forward.py
	$(BIN)/python examples/grouped_gemm.py
	$(BIN)/python examples/column_to_image.py

test: lint
	$(BIN)/pytest -n auto --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)

test-full: override PYTEST_FLAGS += --full
test-full: test test-torch-lowest test-torch-newest test-nvrtc12 $(call if_rocm,test-rocm6)
test-full: $(if $(TINYGRAD),test-emulator)

# `--full` is for the main environment. Other releases of PyTorch get the default tests.
test-torch-lowest test-torch-newest: test-torch-%: .tools/torch-%/.installed
	.tools/torch-$*/bin/python -m pytest tests/pytorch -n auto --maxprocesses 8 $(filter-out --full,$(PYTEST_FLAGS))

test-nvrtc12: .tools/nvrtc12/.installed
	$(BIN)/pytest tests/backends/lowest_compilers.py -k nvrtc $(PYTEST_FLAGS)

test-rocm6: .tools/rocm-lowest/.installed
	$(BIN)/pytest tests/backends/lowest_compilers.py -k hiprtc $(PYTEST_FLAGS)

test-emulator: tools
	TINYGRAD='$(or $(TINYGRAD),$(error test-emulator needs TINYGRAD=path, a checkout of tinygrad: see docs/amd.md))' \
		$(BIN)/pytest tests/amd/executed.py -n auto --maxprocesses 8 --dist worksteal $(PYTEST_FLAGS)

# In the current environment, which needs the GPU's own PyTorch and CuPy. The large arrays go one test at a time.
test-gpu:
	OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 $(PYTHON) -m pytest -m 'gpu and not large' -n auto --maxprocesses 16 $(PYTEST_FLAGS)
	$(PYTHON) -m pytest -m 'gpu and large' $(PYTEST_FLAGS)

# Every family once, under NVIDIA's compute-sanitizer. PyTorch's pool would hide accesses past an array's end.
test-sanitizer:
	for tool in memcheck racecheck; do PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool $$tool --error-exitcode 1 \
		--kernel-name kns=Conv --kernel-name kns=Device $(PYTHON) -m ckbuilder doctor || exit; done

lint: tools
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

tools:
	@$(MAKE) --no-print-directory --jobs 2 .venv/.test .tools/.compilers $(call if_rocm,.tools/cupy-rocm/.installed)

$(BIN)/pip:
	$(PYTHON) -m venv .venv

.venv/.minimal: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) --editable .
	@touch $@

.venv/.test: pyproject.toml | $(BIN)/pip
	$(BIN)/pip $(INSTALL) --no-compile --editable '.[test]' '$(TORCH)'
	@touch $@ .venv/.minimal

# hiprtc, unless ROCm is installed; and a current clang, for architectures that hiprtc does not know yet.
.tools/.compilers:
ifeq ($(CONDA),)
	@echo "Found no micromamba, mamba or conda: tests that need hiprtc or a current clang may be skipped."
else
ifeq ($(wildcard $(or $(ROCM_PATH),/opt/rocm)/lib/libhiprtc.so*),)
	$(call if_rocm,$(CONDA) create --yes --quiet --prefix $(CURDIR)/.tools/rocm --channel conda-forge hip-runtime-amd)
endif
	$(CONDA) create --yes --quiet --prefix $(CURDIR)/.tools/clang --channel conda-forge 'clang>=21' lld llvm-tools
	@touch $@
endif

# CuPy's ROCm and CUDA wheels both install `cupy`, so the tests' ROCm one has an environment of its own.
# It waits for the other install, since both write ckbuilder.egg-info.
.tools/cupy-rocm/.installed: pyproject.toml | .venv/.test
	$(PYTHON) -m venv --without-pip .tools/cupy-rocm
	$(BIN)/pip --python .tools/cupy-rocm/bin/python $(INSTALL) --no-compile --editable '.[rocm]' cupy-rocm-7-0
	@touch $@

.tools/torch-%/.installed: pyproject.toml | .venv/.test
	$(PYTHON) -m venv --without-pip $(@D)
	$(BIN)/pip --python $(@D)/bin/python $(INSTALL) --no-compile --editable '.[$(EXTRAS_$*)]' '$(TORCH_$*)'
	@touch $@

.tools/nvrtc12/.installed: | .venv/.test
	$(BIN)/pip $(INSTALL) --upgrade --target $(@D) '$(NVRTC_LOWEST)'
	@touch $@

.tools/rocm-lowest/.installed: | .venv/.test
	$(or $(CONDA),$(error The lowest hiprtc needs micromamba, mamba or conda)) create --yes --quiet \
		--prefix $(CURDIR)/$(@D) --channel conda-forge '$(COMGR_LOWEST)' libnuma
	$(CONDA) install --yes --quiet --prefix $(CURDIR)/$(@D) --channel conda-forge --no-deps '$(HIPRTC_LOWEST)'
	@touch $@

clean:
	rm -rf .venv .tools build dist *.egg-info .hypothesis .mypy_cache .pytest_cache .ruff_cache
