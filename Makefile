# Every target makes the environment that it needs. docs/contributing.md lists them.
PYTHON ?= python3
VENV ?= .venv
WERROR ?= ON
JOBS ?= 2
# The versions of everything in the environment. Without it, pip takes the newest.
LOCK ?= locks/environment.txt
# `full` builds every module for every processor, and `host` only what this machine can use. `quick`
# adds the emulator to that.
FLAVOR ?= full
# With OFF, `make peers` builds llama.cpp for AVX2 rather than for this processor.
NATIVE ?= ON
# The newest JAX and the abi3 wheel need Python 3.12 or newer.
NEWER_PYTHON ?= python3.12

TOOLS := build/$(shell $(PYTHON) -c 'import sys; print(sys.implementation.cache_tag)')
BUILD := $(TOOLS)/$(FLAVOR)
BIN := $(abspath $(VENV))/bin
INSTALL := $(BIN)/python -m pip install --quiet $(LOCK:%=--constraint %)
PACKAGE := $(VENV)/.package-$(FLAVOR)
PYTEST := $(BIN)/python -m pytest
# OpenBLAS's idle threads would spin on the other worker's core.
PARALLEL_PYTEST := OPENBLAS_NUM_THREADS=1 $(PYTEST) -n $(JOBS)
TIDY := xargs -I % -P $(JOBS) $(BIN)/clang-tidy --quiet %
SOURCES := pyproject.toml CMakeLists.txt $(shell find cmake src jax_gemv -type f ! -name '*.pyc')
CXX_FILES = $(shell find src tests -name '*.cc' -o -name '*.cu' -o -name '*.h')
RESOLVE := $(BIN)/uv pip compile --quiet --upgrade --universal --python-version 3.11 --no-annotate \
  --custom-compile-command "make lock"
REQUIRES := import tomllib; \
  print(*tomllib.load(open("pyproject.toml", "rb"))["build-system"]["requires"], sep="\n")
DEPENDENCIES := import tomllib; \
  print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["dependencies"])

# The capabilities of this machine's GPUs that have kernels, such as 90.
GPUS := $(shell nvidia-smi --query-gpu=compute_cap --format=csv,noheader 2>/dev/null | \
  awk '/^[0-9.]+$$/ && $$1 >= 8 { print $$1 * 10 }' | sort -u | paste -sd ';' -)
EXTRAS := $(if $(GPUS),[cuda13])
# CUDA's compiler and the emulator's fibers need Linux.
LINUX := $(filter Linux,$(shell uname))
EMULATOR := $(if $(LINUX),JAX_GEMV_EMULATOR=ON)
OPTIONS_full := $(EMULATOR)
OPTIONS_host := JAX_GEMV_HOST_ISA=ON $(if $(GPUS),CUDAARCHS='$(GPUS)',JAX_GEMV_CUDA=OFF)
OPTIONS_quick := $(OPTIONS_host) $(EMULATOR)
NVCC := $(and $(LINUX),$(GPUS)$(filter full,$(FLAVOR)),$(TOOLS)/.nvcc)

# Without its cached bytecode, each process that a test starts would take seconds to import JAX.
unexport PYTHONDONTWRITEBYTECODE
export CUDA_PLUGIN_DIR := $(abspath $(VENV))/cuda-plugin

# Builds tests/native/check into build/check-$(1), with the options $(2).
check = export PATH="$(abspath $(TOOLS))/env/bin:$$PATH" && \
  cmake -S tests/native/check -B build/check-$(1) -G Ninja -DCMAKE_BUILD_TYPE=Release $(2) && \
  cmake --build build/check-$(1) --parallel $(JOBS)
ASAN := -DCMAKE_CXX_FLAGS='-fsanitize=address,undefined -fno-sanitize-recover=all'
ARM := -DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64 \
  -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++ -DCMAKE_EXE_LINKER_FLAGS=-static
ARM_PYTHON := $(abspath build/python-aarch64)

.PHONY: run quickstart test quick-tests test-all test-xla test-slow test-versions test-packages
.PHONY: test-arm test-avx512 sanitize fuzz lint format notebooks bench models tables peers lock clean
.PHONY: wheels test-arm-wheel cross-macos arm-cycles

# A newcomer's compiler may warn of things that ours doesn't. JAX installs while it compiles.
run:
	$(MAKE) --no-print-directory -j2 quickstart FLAVOR=host WERROR=OFF

quickstart: $(PACKAGE)
	$(BIN)/python examples/quickstart.py

# The tests' packages install while the kernels compile.
test:
	$(MAKE) --no-print-directory -j2 quick-tests FLAVOR=quick

quick-tests: $(VENV)/.test
	$(PARALLEL_PYTEST) --quick $(ARGS)

test-all: $(VENV)/.test $(VENV)/.cuda-tools
	$(PARALLEL_PYTEST) $(ARGS)

# The lock gives Python 3.12 JAX 0.11. These tests need no more than the CPU module.
test-xla:
	$(MAKE) .venv-xla/.package-host PYTHON=python3.12 VENV=.venv-xla FLAVOR=host
	.venv-xla/bin/python -m pip install --quiet $(LOCK:%=--constraint %) pytest hypothesis
	.venv-xla/bin/python -m pytest tests/product/test_xla.py $(ARGS)

test-slow: $(VENV)/.test $(VENV)/.cuda-tools
	$(PYTEST) -m slow $(ARGS)

# Without CI set, a library that can't be imported skips its own tests.
test-versions:
	rm -rf .venv-newest
	CI= $(MAKE) test-all PYTHON=$(NEWER_PYTHON) VENV=.venv-newest LOCK=

test-packages:
	$(NEWER_PYTHON) tools/check_packages.py $(ARGS)

test-arm: $(TOOLS)/.tools
	$(call check,arm,$(ARM))
	qemu-aarch64 -cpu neoverse-n1 build/check-arm/check 400 neon
	qemu-aarch64 -cpu max build/check-arm/check 400 neon_i8mm
	qemu-aarch64 -cpu cortex-a72 build/check-arm/check 120 portable

arm-cycles: $(TOOLS)/.tools
	$(call check,arm,$(ARM))
	$(PYTHON) tools/arm_cycles.py build/check-arm/check

wheels:
	$(NEWER_PYTHON) tools/build_wheels.py $(ARGS)

# Debian's Python for Arm is too old for the wheel, so this one comes from conda-forge.
test-arm-wheel:
	test -d $(ARM_PYTHON) || micromamba create -qy -p $(ARM_PYTHON) -c conda-forge \
	  --platform linux-aarch64 --no-pyc python=3.12
	rm -rf $(ARM_PYTHON)/site
	$(NEWER_PYTHON) -m pip install --quiet --target $(ARM_PYTHON)/site --only-binary :all: \
	  $(foreach glibc,17 27 28 31 34 35 36,--platform manylinux_2_$(glibc)_aarch64) \
	  --python-version 3.12 dist/*aarch64.whl
	cd $(ARM_PYTHON)/site && qemu-aarch64 -cpu neoverse-n1 -L /usr/aarch64-linux-gnu \
	  ../bin/python3.12 -m jax_gemv check --format bfloat16 float16 int4 q4_k

cross-macos: $(TOOLS)/.tools
	$(TOOLS)/env/bin/pip install --quiet ziglang
	export PATH="$(abspath $(TOOLS))/env/bin:$$PATH" && \
	  cmake -S . -B build/macos -G Ninja -DCMAKE_BUILD_TYPE=Release -DJAX_GEMV_WERROR=$(WERROR) \
	    --toolchain cmake/MacosWithZig.cmake && \
	  cmake --build build/macos --parallel $(JOBS)

test-avx512: $(TOOLS)/.tools
	$(call check,avx512,-DSIMULATE_X86=ON -DJAX_GEMV_HOST_ISA=ON)
	build/check-avx512/check 1000

# ThreadSanitizer can't start under the widest address randomization, hence setarch.
sanitize: $(TOOLS)/.tools
	$(call check,asan,$(ASAN))
	build/check-asan/check 500
	$(call check,tsan,-DCMAKE_CXX_FLAGS=-fsanitize=thread)
	setarch -R build/check-tsan/check 200
	setarch -R build/check-tsan/team

fuzz: $(VENV)/.test
	$(BIN)/python tools/fuzz.py $(ARGS)

lint: $(VENV)/.lint
	$(BIN)/ruff check
	$(BIN)/ruff format --check
	$(BIN)/mypy
	$(BIN)/clang-format --dry-run --Werror $(CXX_FILES)
	ls src/*/*.cc src/cuda/hardware/*.cc | $(TIDY) -p $(BUILD)/cmake
	ls src/cpu/kernels/*.cc | $(TIDY) -p $(BUILD)/cmake --checks='-clang-analyzer-*'
	ls src/cuda/kernels/*.cu | $(TIDY) -- -x c++ -std=c++20 -Isrc -Isrc/emulator

format: $(VENV)/.lint
	$(BIN)/python tools/format_table.py
	$(BIN)/ruff check --select I --fix
	$(BIN)/ruff format
	$(BIN)/clang-format -i $(CXX_FILES)

notebooks: $(VENV)/.test
	PATH="$(BIN):$$PATH" jupyter execute --inplace notebooks/*.ipynb

bench: $(VENV)/.test
	$(BIN)/python benchmarks/cpu.py $(ARGS)

models:
	$(MAKE) .venv-models/.models PYTHON=$(NEWER_PYTHON) VENV=.venv-models LOCK= FLAVOR=host
	.venv-models/bin/python benchmarks/models.py $(ARGS)

tables: $(VENV)/.test
	$(BIN)/python benchmarks/doc_tables.py

peers: $(VENV)/.pip
	CMAKE_ARGS=-DGGML_NATIVE=$(NATIVE) $(INSTALL) --no-cache-dir --no-binary llama-cpp-python \
	  --group peers

# Only jaxlib's headers are needed to build, so what it depends on is left out.
lock: $(VENV)/.pip
	$(INSTALL) uv
	$(RESOLVE) pyproject.toml --all-extras --group test --group cuda-tools --group lint \
	  --group pins -o locks/environment.txt
	($(PYTHON) -c '$(REQUIRES)'; echo cmake; echo ninja; echo pip) | $(RESOLVE) - \
	  $(foreach unused,numpy scipy ml-dtypes,--no-emit-package $(unused)) -o locks/build.txt

clean:
	rm -rf build dist .venv .venv-*

# The build has an environment of its own, since it needs the oldest jaxlib. It is kept, so that
# only what changed is compiled again.
$(TOOLS)/.tools: locks/build.txt
	$(PYTHON) -m venv $(TOOLS)/env
	grep -v ^nvidia $< > $(TOOLS)/requirements.txt
	$(TOOLS)/env/bin/pip install --quiet --no-deps --no-compile -r $(TOOLS)/requirements.txt
	touch $@

$(TOOLS)/.nvcc: $(TOOLS)/.tools
	$(TOOLS)/env/bin/pip install --quiet --no-deps --no-compile -r locks/build.txt
	touch $@

$(BUILD)/.wheel: $(TOOLS)/.tools $(NVCC) $(SOURCES)
	@echo "Compiling the kernels. The first time takes a few minutes."
	rm -rf $(BUILD)/wheel
	$(OPTIONS_$(FLAVOR)) $(TOOLS)/env/bin/pip wheel --quiet --no-deps --no-build-isolation \
	  -Cbuild-dir=$(BUILD)/cmake -Ccmake.define.JAX_GEMV_WERROR=$(WERROR) -w $(BUILD)/wheel .
	touch $@

$(VENV)/.pip: $(LOCK)
	$(PYTHON) -m venv $(VENV)
	$(INSTALL) 'pip>=25.1'
	touch $@

$(VENV)/.dependencies: $(VENV)/.pip pyproject.toml
	$(INSTALL) --no-compile $$($(PYTHON) -c '$(DEPENDENCIES)')
	touch $@

$(PACKAGE): $(VENV)/.dependencies $(BUILD)/.wheel
	rm -f $(VENV)/.package-*
	$(INSTALL) --force-reinstall --no-deps $(BUILD)/wheel/*.whl
	$(if $(EXTRAS),$(INSTALL) --no-compile "$$(ls $(BUILD)/wheel/*.whl)$(EXTRAS)")
	touch $@

$(VENV)/.test-packages: $(VENV)/.dependencies
	$(INSTALL) --no-compile --group test
	touch $@

$(VENV)/.test: $(VENV)/.test-packages | $(PACKAGE)
	touch $@

# JAX's CUDA plugin is kept off the path: with no GPU, it is only for compiling ahead of time.
# It can lag behind the newest jaxlib. Its tests are then skipped, or fail in CI.
$(VENV)/.cuda-tools: $(VENV)/.test
ifdef LINUX
	$(INSTALL) --group cuda-tools
	$(INSTALL) --no-deps nvidia-cutlass==4.2.0.0
	-version=$$($(BIN)/python -c 'import jaxlib; print(jaxlib.__version__)'); \
	$(INSTALL) --no-deps --upgrade --target $(CUDA_PLUGIN_DIR) \
	  jax-cuda13-plugin==$$version jax-cuda13-pjrt==$$version
endif
	touch $@

# keras-hub's own dependencies include TensorFlow, which its JAX models don't need.
$(VENV)/.models: pyproject.toml | $(PACKAGE)
	$(INSTALL) --group models
	$(INSTALL) --no-deps keras-hub==0.32.0
	touch $@

$(VENV)/.lint: pyproject.toml $(LOCK) | $(PACKAGE)
	$(INSTALL) --group lint
	touch $@
