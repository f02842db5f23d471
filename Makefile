# Every target sets up .venv and builds what it needs.

PYTHON ?= python3
MODEL ?= hf://HuggingFaceTB/SmolLM2-135M-Instruct
FUZZ_SECONDS ?= 300

BIN := .venv/bin
INSTALL := $(BIN)/pip install --quiet
# Some machines pin OpenBLAS to an old CPU's kernels, which would weaken NumPy as a peer.
BENCH := env -u OPENBLAS_CORETYPE -u OPENBLAS_L2_SIZE $(BIN)/pytest bench \
	--benchmark-columns=min,median,rounds --benchmark-sort=min $(ARGS)

.PHONY: demo build lint test test-native test-slow test-models test-cuda test-package test-platforms \
	test-windows wheels bench gate gate-quick figures fuzz clean

demo: build
	mkdir -p build
	$(BIN)/apr convert "$(MODEL)" build/demo.apr -q q4_0 --force
	$(BIN)/apr verify build/demo.apr
	$(BIN)/apr inspect build/demo.apr

build: .venv/has-apr
	$(BIN)/python setup.py --quiet build_ext --inplace
	$(BIN)/python -m compileall -q apr

lint: build .venv/has-test
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy

test: lint
	$(BIN)/pytest $(ARGS)

test-native: build .venv/has-test
	$(BIN)/pytest -m native $(ARGS)

test-slow: build .venv/has-test .venv/has-s3
	$(BIN)/pytest -m slow $(ARGS)

test-models: build .venv/has-test .venv/has-models
	$(BIN)/pytest -m models $(ARGS)

test-cuda: build .venv/has-test .venv/has-models
	$(BIN)/pytest -m cuda $(ARGS)

test-package: build .venv/has-test .venv/has-models .venv/has-wheels
	$(BIN)/pytest -m package $(ARGS)

test-platforms: build .venv/has-test .venv/has-wheels
	$(BIN)/mypy --platform win32 --cache-dir .mypy_cache/windows
	$(BIN)/pytest -m platforms $(ARGS)

test-windows: build .venv/has-test .venv/has-wheels
	$(BIN)/pytest -m platforms tests/platforms/test_wine.py -k readme
	$(BIN)/python -m tools.wine $(ARGS)

wheels: .venv/has-wheels
	$(BIN)/python -m tools.wheels $(ARGS)

QUICK_PEERS := .venv/has-test .venv/has-models .venv/has-bench

bench: build $(QUICK_PEERS) .venv/has-heavy-peers
	$(BENCH)

gate: build $(QUICK_PEERS) .venv/has-heavy-peers
	$(BENCH) --gate

gate-quick: build $(QUICK_PEERS)
	$(BENCH) --gate -m quick

# Measures on the best backend, and with AVX2 forced. It then updates bench/measured.jsonl, and from it the docs'
# tables and charts, but no floor. With ARGS="-k name", only those cases change. pytest exits with 5 if it ran none.
figures: build $(QUICK_PEERS) .venv/has-heavy-peers
	rm -f build/figures-*.json
	$(BENCH) --benchmark-json=build/figures-best.json
	if $(BIN)/apr --version | grep -q '(avx512'; then \
		APR_BACKEND=avx2 $(BENCH) --ratios-only --benchmark-json=build/figures-avx2.json || test $$? = 5; fi
	$(BIN)/python -m bench.figures $$(find build -maxdepth 1 -name 'figures-*.json' -size +0)

fuzz: build .venv/has-test .venv/has-fuzz
	$(BIN)/python -m tests.fuzz.run --seconds $(FUZZ_SECONDS) $(ARGS)

clean:
	rm -rf .venv build dist *.egg-info apr/*.so

$(BIN)/pip:
	$(PYTHON) -m venv .venv
	$(INSTALL) --upgrade "pip>=25.1"

.venv/has-apr: pyproject.toml | $(BIN)/pip
	$(INSTALL) --group build
	$(INSTALL) --no-build-isolation --editable .
	touch $@

# GCC 12 takes llama.cpp's AMX configuration for dead stores and drops it, which crashes on recent Xeons.
KEEP_STORES = $(if $(findstring Free Software,$(shell $(CXX) --version)),-fno-tree-dse -fno-dse)

# One for each dependency group in pyproject.toml.
.venv/has-%: pyproject.toml | .venv/has-apr
	CXXFLAGS="$(KEEP_STORES) $$CXXFLAGS" CMAKE_ARGS="-DLLAVA_BUILD=OFF $$CMAKE_ARGS" $(INSTALL) --group $*
	touch $@
