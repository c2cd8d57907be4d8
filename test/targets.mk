# Targets for development; docs/development.md describes them.

TEST_PYTHON ?= /usr/bin/python3
PYTEST = PG_CONFIG='$(PG_CONFIG)' $(TEST_PYTHON) -m pytest -c test/pytest.ini
FORMATTED = $(wildcard src/*.c src/*/*.c src/*/*.cpp src/*/*.h test/*/*.c test/*/*.cpp)
T ?= test

.PHONY: test test-long format

test:
	$(PYTEST) -m 'not slow' $(T)

test-long:
	$(PYTEST) -m slow $(T)

format:
	clang-format -i $(FORMATTED)
