# The front door. CMake does the building.

MODEL ?= ibm-granite/granite-3.1-1b-a400m-instruct
BUILD ?= build
CMAKE_FLAGS ?=
PYTEST_FLAGS ?=
SLOW ?=
PARTS ?=
SECONDS ?= 600

# Other builds, such as the sanitized one and the wheel's, reuse the xgrammar of this one.
test-sanitized sanitized-build coverage fuzz wheel test-install: \
    export BERTH_XGRAMMAR ?= $(abspath $(BUILD))/xgrammar

.PHONY: build run test-build test sanitized-build test-sanitized test-install test-trainers \
    wheel coverage soak lint fuzz gpu-check python clean

build:
	@tools/install-packages build
	cmake -S . -B $(BUILD) -G Ninja $(CMAKE_FLAGS)
	cmake --build $(BUILD)

run: build
	@if [ -d '$(MODEL)' ] || $(BUILD)/berth download '$(MODEL)' >/dev/null; then \
	    $(BUILD)/berth check '$(MODEL)'; \
	else \
	    echo "$(MODEL) can't be had, so this drills a small Qwen3-MoE shape with seeded weights."; \
	    $(BUILD)/berth check bench/shapes/small-qwen3-moe --load-format dummy; \
	fi

wheel:
	@tools/install-packages build
	tools/make-wheel $(BUILD)/wheel

# Python's packages download while the compiler works.
test-build:
	@tools/install-packages test $(if $(SLOW),slow)
	@$(MAKE) --no-print-directory -j2 python build CMAKE_FLAGS='-DBERTH_TESTS=ON $(CMAKE_FLAGS)'

test: test-build
	@SLOW=$(SLOW) tools/run-tests $(BUILD) $(PYTEST_FLAGS)

sanitized-build:
	@$(MAKE) --no-print-directory test-build BUILD=$(BUILD)/sanitized \
	    CMAKE_FLAGS='-DBERTH_SANITIZE=address,undefined $(CMAKE_FLAGS)'

test-sanitized: sanitized-build
	@SLOW=$(SLOW) tools/run-tests $(BUILD)/sanitized $(PYTEST_FLAGS)

# Builds and installs the Python package in three ways, which takes some minutes.
test-install:
	@tools/install-packages test
	@$(MAKE) --no-print-directory -j2 python build
	BERTH_BUILD=$(BUILD) .venv/bin/pytest -v --packages tests/python/package/test_install.py

# Real trainers, each in an environment of its own. PARTS names some of tests/trainers/*.txt.
test-trainers: test-build
	@tools/test-trainers $(BUILD) $(PARTS)

# Counts left by an earlier run would add to this one's.
coverage:
	@[ ! -d build/coverage ] || find build/coverage -name '*.gcda' -delete
	@$(MAKE) --no-print-directory test SLOW=1 BUILD=build/coverage \
	    CMAKE_FLAGS='-DCMAKE_C_FLAGS=--coverage -DCMAKE_C_FLAGS_RELEASE=-O1 $(CMAKE_FLAGS)'
	.venv/bin/gcovr build/coverage --html-details build/coverage/report/ --print-summary

soak: SECONDS = 1800
soak:
	@tools/install-packages test
	@$(MAKE) --no-print-directory -j2 python build
	BERTH_BUILD=$(BUILD) BERTH_SOAK_SECONDS=$(SECONDS) .venv/bin/pytest -s tests/python/server/test_soak.py

lint: test-build
	@tools/install-packages lint
	@tools/lint $(BUILD)

fuzz:
	@tools/install-packages fuzz
	cmake -S . -B build/fuzz -G Ninja -DCMAKE_C_COMPILER=clang -DBERTH_TESTS=ON -DBERTH_FUZZ=ON \
	    -DBERTH_SANITIZE=address,undefined $(CMAKE_FLAGS)
	cmake --build build/fuzz --target fuzzers
	@tools/fuzz build/fuzz $(SECONDS) $(PARTS)

# For a machine with a GPU; STAND_IN=1 rehearses it on any. It installs nothing, and needs no network.
gpu-check:
	@$(if $(wildcard .venv/bin/pytest),.venv/bin/python,python3) tools/gpu_check.py $(PARTS) \
	    $(if $(filter-out 0,$(STAND_IN)),--stand-in)

python:
	@tools/install-python

clean:
	rm -rf $(BUILD)
