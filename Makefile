# make run         answer a prompt, on the GPU if there is one (MODEL and PROMPT choose others)
# make test        the tests; they need no GPU, and those that lack something say that they skipped
# make test-full   also the slow tests, and those that need the real model, which it downloads
# make lint        rustfmt, clippy, ruff and mypy
#
# Each first installs what it lacks, through scripts/setup.sh.

TEST_MODEL := HuggingFaceTB/SmolLM2-135M-Instruct
MODEL ?= HuggingFaceTB/SmolLM2-135M-Instruct
PROMPT ?= Why is the sky blue? Explain it simply.

TOOLS := $(CURDIR)/target/tools/bin
PHOBOS := $(or $(CARGO_TARGET_DIR),target)/debug/phobos
PHOBOS_TEST_PTXAS ?= $(TOOLS)/ptxas
export PHOBOS_TEST_PTXAS

# Through the environment and unexpanded, so that quotes and dollar signs in them stay text.
run: export RUN_MODEL := $(value MODEL)
run: export RUN_PROMPT := $(value PROMPT)

.PHONY: run test test-full test-model lint llvm ptxas

run: llvm
	cargo run --release --bin phobos -- run -m "$$RUN_MODEL" -- "$$RUN_PROMPT"

test: llvm ptxas
	cargo test --workspace --no-fail-fast -- --nocapture $(TEST_FLAGS)

test-full:
	model=$$($(MAKE) -s test-model) && PHOBOS_TEST_MODEL=$$model $(MAKE) test TEST_FLAGS=--include-ignored

# Downloads the model for PHOBOS_TEST_MODEL and prints its folder. The tests' own build of `phobos` does
# it, since `cargo run` would select other features and compile much of the tree again.
test-model: llvm
	cargo test --workspace --no-run
	$(PHOBOS) pull $(TEST_MODEL)

lint: llvm
	scripts/setup.sh python
	cargo fmt --all --check
	cargo clippy --workspace --all-targets -- -D warnings
	cargo clippy --workspace --no-default-features -- -D warnings
	$(TOOLS)/ruff check
	$(TOOLS)/ruff format --check
	$(TOOLS)/mypy $$(git ls-files '*.py')

llvm:
	@scripts/setup.sh llvm

ptxas:
ifeq ($(PHOBOS_TEST_PTXAS),$(TOOLS)/ptxas)
	@scripts/setup.sh ptxas
endif
