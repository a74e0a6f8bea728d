# Everything here works on a fresh clone with a C++20 compiler and Python. It stays in .venv/ and build/make/.
#
#   make run             a short checked benchmark, then an answer from a small real model
#   make test            the C++ and Python tests, which are also test-cpp and test-python
#   make test-neon       the small operator tests for AArch64, under qemu-user (needs a cross compiler)
#   make test-sanitized  the CPU tests under ASan and UBSan (needs clang 22)
#   make emulate         the small GPU tests in the emulator (needs the CUDA toolkit, but no GPU)
#   make fuzz            libFuzzer on the layout decoders and the World tokenizer (needs clang)
#   make lint            clang-format, ruff, mypy and clang-tidy
#   make sanitize        the small GPU tests under compute-sanitizer
#   make build           only the package, for .venv/bin/halfbyte and .venv/bin/python
#   make clean

PYTHON ?= python3
HALFBYTE_CUDA ?= $(shell nvidia-smi -L 2>/dev/null | grep -q ^GPU && echo AUTO || echo OFF)
HALFBYTE_CUDA_ARCHITECTURES ?=
HALFBYTE_WERROR ?= OFF
# AUTO skips the C++ tests if GoogleTest is neither installed nor to be fetched. ON makes that an error.
HALFBYTE_TESTS ?= AUTO
JOBS ?= $(shell nproc)
PYTEST_OPTIONS ?=
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= What is the capital of France?

BUILD := build/make
BIN := $(CURDIR)/.venv/bin
PIP := "$(BIN)/pip" install --quiet --no-compile --disable-pip-version-check
CPP_TESTS := $(BUILD)/tests/cpp/halfbyte_tests
CPP_FILES = $(shell find include src bindings python tests examples -name '*.h' -o -name '*.cpp' -o -name '*.cu' -o -name '*.cuh')

# The build whose host files clang-tidy reads. Only a CUDA build lists all of them.
TIDY_BUILD ?= $(BUILD)

.PHONY: run test fuzz test-neon lint lint-style lint-types lint-tidy emulate sanitize build build-tests clean
.PHONY: test-cpp test-python test-sanitized build-sanitized
.NOTPARALLEL:

# A download that fails is said in one line, and is no failure of the build.
define FETCH_MODEL
import sys
from halfbyte import Error
from halfbyte._models.hub import find_folder
try:
    find_folder(sys.argv[1], None, check=lambda config: None)
except Error as error:
    sys.exit(f"No text was generated: {error}")
endef
export FETCH_MODEL MODEL PROMPT

run: build
	@"$(BIN)/halfbyte" bench --quick
	@echo
	@if "$(BIN)/python" -c "$$FETCH_MODEL" "$$MODEL"; then \
	  echo "> $$PROMPT"; \
	  "$(BIN)/halfbyte" generate "$$MODEL" "$$PROMPT" --chat --weights int4 --max-tokens 96; \
	fi

# Wider instructions must not leak out of their kernels.
ifeq ($(HALFBYTE_CUDA) $(shell uname -m) $(notdir $(shell command -v qemu-x86_64)),OFF x86_64 qemu-x86_64)
WITHOUT_AVX = qemu-x86_64 -cpu Nehalem $(CPP_TESTS) --gtest_brief=1 --gtest_filter='*TakesItsWidest*:*NanStays*float32'
else
WITHOUT_AVX = @echo "Skipped the tests without AVX: they need qemu-user and an x86-64 build without CUDA"
endif

# Runs the GoogleTest program that follows it in so many shards at once.
IN_SHARDS = seq 0 $$(($(1) - 1)) | xargs -P $(1) -I{} env GTEST_TOTAL_SHARDS=$(1) GTEST_SHARD_INDEX={} \
  OMP_WAIT_POLICY=passive

# What CMake said if it left the C++ tests out. It is read in recipes, once build-tests has run.
SKIPPED = $(shell grep -o 'The C++ tests are skipped' .venv/configure.log)

test: test-cpp test-python
	$(if $(SKIPPED),@echo "$(SKIPPED) for want of GoogleTest. Only the Python tests ran.")

# The references use only one core. A GPU's tests need its memory to themselves.
test-cpp: build-tests
	$(if $(SKIPPED),,$(call IN_SHARDS,$(if $(filter OFF,$(HALFBYTE_CUDA)),2,1)) $(CPP_TESTS) --gtest_brief=1)
	$(if $(SKIPPED),,$(WITHOUT_AVX))
	PATH="$(BIN):$$PATH" .ci/installed-library $(BUILD)

test-python: build-tests .venv/extra-test
	OMP_WAIT_POLICY=passive "$(BIN)/python" -m pytest -q $(PYTEST_OPTIONS)

# GoogleTest succeeds when its filter matches nothing, and when every test skips.
EMULATED ?= *Small*cuda*
emulate: .venv/ready
	@"$(BIN)/cmake" -S . -B build/emulated -G Ninja -DCMAKE_MAKE_PROGRAM="$(BIN)/ninja" -DHALFBYTE_TESTS=ON \
	  -DHALFBYTE_WERROR=$(HALFBYTE_WERROR) -DHALFBYTE_CUDA=EMULATED -DHALFBYTE_CUDA_ARCHITECTURES="80;90a" > /dev/null
	@"$(BIN)/cmake" --build build/emulated --parallel $(JOBS)
	$(call IN_SHARDS,$(JOBS)) build/emulated/tests/cpp/halfbyte_tests --gtest_brief=1 --gtest_filter='$(EMULATED)' \
	  > build/emulated/tests.log; status=$$?; cat build/emulated/tests.log; exit $$status
	@grep -q 'PASSED.*[1-9][0-9]* test' build/emulated/tests.log || { echo "No test ran in the emulator" >&2; exit 1; }

test-neon: .venv/ready
	@$(MAKE) --no-print-directory --jobs $(JOBS) --file tests/neon.mk

WITH_SANITIZERS = --no-print-directory --jobs $(JOBS) --file tests/sanitized/sanitized.mk BIN="$(BIN)"
test-sanitized: .venv/extra-test
	@$(MAKE) $(WITH_SANITIZERS) test

build-sanitized: .venv/ready
	@$(MAKE) $(WITH_SANITIZERS) programs

fuzz:
	@$(MAKE) --no-print-directory --jobs $(JOBS) --file tests/fuzz/fuzz.mk

lint: lint-style lint-types lint-tidy

lint-style: .venv/extra-lint
	@clang-format --dry-run --Werror $(CPP_FILES)
	"$(BIN)/ruff" check .
	"$(BIN)/ruff" format --check .

# The build writes the extension's type stub.
lint-types: build .venv/extra-lint
	"$(BIN)/mypy"

lint-tidy: $(if $(filter $(BUILD),$(TIDY_BUILD)),build-tests)
	.ci/tidy $(TIDY_BUILD) $(JOBS)

# The tests would skip, and so pass, in a build that cannot use a GPU.
SANITIZED := --error-exitcode 1 $(CPP_TESTS) --gtest_brief=1 --gtest_filter='*Small*cuda*'
sanitize: HALFBYTE_TESTS = ON
sanitize: build-tests
	@"$(BIN)/halfbyte" bench --device cuda --list > /dev/null
	compute-sanitizer --tool memcheck $(SANITIZED)
	compute-sanitizer --tool racecheck $(SANITIZED)

# One build folder serves both, so the library is compiled once.
build build-tests: .venv/ready
	@"$(BIN)/cmake" -S . -B $(BUILD) -G Ninja -DCMAKE_MAKE_PROGRAM="$(BIN)/ninja" \
	  -DHALFBYTE_PYTHON=ON -DPython_EXECUTABLE="$(BIN)/python" \
	  -DHALFBYTE_TESTS=$(if $(filter build-tests,$@),$(HALFBYTE_TESTS),OFF) -DHALFBYTE_WERROR=$(HALFBYTE_WERROR) \
	  -DHALFBYTE_CUDA=$(HALFBYTE_CUDA) -DHALFBYTE_CUDA_ARCHITECTURES="$(HALFBYTE_CUDA_ARCHITECTURES)" \
	  > .venv/configure.log
	@sed -n 's/^-- halfbyte: //p' .venv/configure.log
	@"$(BIN)/cmake" --build $(BUILD) --parallel $(JOBS)

# pip installs the dependencies and the command, and links to python/. It compiles nothing.
EDITABLE := $(PIP) -C wheel.cmake=false -C wheel.py-api=py3 -C editable.mode=inplace --editable

.venv/ready: pyproject.toml
	@echo "Preparing .venv"
	@$(PYTHON) -m venv .venv
	@$(PIP) 'pip>=23.1' cmake ninja $(shell grep -o '"nanobind[^"]*"' pyproject.toml)
	@$(EDITABLE) .
	@touch $@

# Any optional dependencies of pyproject.toml, such as `make .venv/extra-plot`.
.venv/extra-%: .venv/ready
	@echo "Installing the $* extra"
	@$(EDITABLE) '.[$*]'
	@touch $@

clean:
	rm -rf $(BUILD) .venv python/halfbyte/_core*.so python/halfbyte/_core.pyi
