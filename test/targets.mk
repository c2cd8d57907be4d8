# Targets for development; docs/development.md describes them.
#
# They work before PostgreSQL is installed: each installs what is missing, and
# leaves what needs PGXS to another run of make.

.PHONY: test test-long test-faults test-unfenced test-sanitize demo bench bench-docs conformance lint lint-c format server mongodb

TEST_PYTHON ?= /usr/bin/python3
MONGODB = $(CACHE)/mongodb-8
PYMONGO_VERSION = 4.20.3
PYMONGO = $(CACHE)/pymongo-$(PYMONGO_VERSION)
HARNESS = PG_CONFIG='$(PG_CONFIG)' MONGODB='$(MONGODB)' PYTHONPATH='test:src/python:$(PYMONGO)/packages' $(TEST_PYTHON)
PYTEST = $(HARNESS) -m pytest -c test/pytest.ini
PACKAGES = test/tools/packages.sh
T ?= test

# Without micromamba to fetch MongoDB, the tests that need it are skipped.
ORACLE = $(if $(shell command -v micromamba),mongodb,$(PYMONGO)/installed)

test: server $(ORACLE)
	@$(PACKAGES) test
	@$(PYTEST) --numprocesses=auto --dist=loadfile -m 'not slow' $(T)

# These write gigabytes, and naming a directory keeps them out of memory.
test-long: export TMPDIR ?= /tmp
test-long: server $(ORACLE)
	@$(PACKAGES) test
	@$(PYTEST) -m slow $(T)

test-faults:
	@$(MAKE) --no-print-directory test-long T='-s test/faults -k many_faults'

# The checker must catch a build that lacks the fences.
test-unfenced:
	@$(MAKE) --no-print-directory test-long T='-s test/faults -k without_fencing' FENCING=off

test-sanitize:
	@$(MAKE) --no-print-directory test SANITIZE=address,undefined

demo: server
	@$(PACKAGES) demo
	@$(HARNESS) -m demo $(if $(KEEP),--keep)

bench: server mongodb
	@$(PACKAGES) bench
	@$(HARNESS) -m bench $(B)

bench-docs: $(PYMONGO)/installed
	@$(PACKAGES) bench
	@$(HARNESS) -m bench --publish

include $(wildcard test/*/targets.mk)

PG_SOURCE ?= $(CACHE)/source-$(or $(MAJORVERSION),15)

# The suites' scripts rely on details of psql that change even between minor versions.
SOURCE_PSQL = $(CACHE)/psql-$(notdir $(abspath $(PG_SOURCE)))

conformance: server $(SOURCE_PSQL)/installed | $(PG_SOURCE)
	@$(PACKAGES) source
	@$(HARNESS) -m conformance --source='$(PG_SOURCE)' --psql='$(SOURCE_PSQL)/bin/psql' $(SUITES)

$(SOURCE_PSQL)/installed: | $(PG_SOURCE)
	@$(PACKAGES) source
	test/tools/server.sh $(@D) psql '$(PG_SOURCE)'

$(CACHE)/source-%:
	@$(PACKAGES) source
	test/tools/source.sh $* $@

server: $(if $(SERVER),$(CACHE)/server-$(SERVER)/installed)

$(CACHE)/server-assert/installed: | $(PG_SOURCE)
	@$(PACKAGES) source
	test/tools/server.sh $(@D) assert '$(PG_SOURCE)'

$(CACHE)/server-%/installed:
	test/tools/server.sh $(@D) $*

mongodb: $(MONGODB)/installed $(PYMONGO)/installed

$(MONGODB)/installed:
	@command -v micromamba >/dev/null || { echo "Fetching MongoDB takes micromamba.  Install it." >&2; exit 1; }
	micromamba create --quiet --yes --prefix $(@D) --override-channels --channel conda-forge mongodb=8.0
	touch $@

# In a directory of its own, so that it can join Debian's packages on the path.
$(PYMONGO)/installed:
	@$(PACKAGES) pip
	$(TEST_PYTHON) -m venv $(@D)
	$(@D)/bin/pip install --quiet --upgrade --target $(@D)/packages pymongo==$(PYMONGO_VERSION)
	touch $@

RUFF_VERSION = 0.14.0
RUFF = $(CACHE)/ruff-$(RUFF_VERSION)/bin/ruff
FORMATTED = $(wildcard src/*.c src/*/*.c src/*/*.cpp src/*/*.h src/*/*/*.c src/*/*/*.cpp src/*/*/*.h bench/*/*.cpp test/*/*.c test/*/*.cpp)
SCRIPTS_CHECKED = .ci/run $(wildcard test/*/*.sh docker/*.sh)
CHECKER = test/faults/checker
TYPED = test/harness test/demo test/conformance bench src/python/tippy

$(RUFF):
	@$(PACKAGES) lint
	$(TEST_PYTHON) -m venv $(CACHE)/ruff-$(RUFF_VERSION)
	$(@D)/pip install --quiet ruff==$(RUFF_VERSION)

format: $(RUFF)
	clang-format -i $(FORMATTED)
	$(RUFF) check --quiet --fix-only --select I .
	$(RUFF) format --quiet .
	gofmt -w $(CHECKER)

lint: $(RUFF) $(PYMONGO)/installed
	@$(PACKAGES) lint
	@clang-format --dry-run --Werror $(FORMATTED)
	$(RUFF) check --quiet .
	$(RUFF) format --quiet --diff .
	shellcheck $(SCRIPTS_CHECKED)
	test -z "$$(gofmt -d $(CHECKER))" && cd $(CHECKER) && go vet .
	PYTHONPATH='$(PYMONGO)/packages' $(TEST_PYTHON) -m mypy --strict --ignore-missing-imports $(TYPED)
	@$(MAKE) --no-print-directory --keep-going --output-sync -j$$(nproc) lint-c

# An object under build/lint stands for a source that passed.
LINTED = $(addprefix build/lint/,$(OBJS) $(DAEMON_OBJS) $(filter %/noverbs.o,$(UNUSED_TRANSPORT:.cpp=.o)) $(MEMNODE_TOOLS))
TIDY = clang-tidy --quiet $< -- $(patsubst -I/%,-isystem /%,$(filter-out -MMD -MP,$(CPPFLAGS))) -Wall

lint-c: $(LINTED)

build/lint/%.o: %.c .clang-tidy
	@mkdir -p $(@D)
	@echo lint $<
	@$(TIDY)
	@$(CC) $(CFLAGS) $(CPPFLAGS) -Werror -c -o $@ $<

build/lint/%.o: %.cpp .clang-tidy
	@mkdir -p $(@D)
	@echo lint $<
	@$(TIDY) -std=c++17
	@$(CXX) $(CXXFLAGS) $(CPPFLAGS) -Werror -c -o $@ $<

-include $(LINTED:.o=.d)
