# The targets for memory nodes; docs/development.md describes them.

.PHONY: test-memnode test-rdma test-fuzz

CHOSEN = $(filter-out test,$(T))

test-memnode: server
	@$(PACKAGES) test
	@MEMORY_NODE=1 $(PYTEST) --numprocesses=auto --dist=loadfile -m 'not slow and not local_disk' $(or $(CHOSEN),test/store)

test-rdma: server $(CACHE)/rdma-guest/vmlinuz
	@$(PACKAGES) test rdma
	@$(MAKE) --no-print-directory -s build/rdma-probe
	@$(HARNESS) -m rdma '$(CACHE)/rdma-guest' $(CHOSEN)

$(CACHE)/rdma-guest/vmlinuz:
	@$(PACKAGES) rdma
	test/rdma/kernel.sh '$(@D)'

build/rdma-probe: test/rdma/probe.c
	@mkdir -p $(@D)
	$(CC) -Wall -Werror -o $@ $< -lrdmacm -libverbs

FUZZ_SECONDS ?= 60

test-fuzz:
	@$(PACKAGES) fuzz
	@mkdir -p build/fuzz-corpus
	clang++ -std=c++17 -g -O1 -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all -Isrc -o build/fuzz-wire \
		test/memnode/fuzz.cpp src/memnode/wire.cpp
	build/fuzz-wire -max_total_time=$(FUZZ_SECONDS) -max_len=1024 -artifact_prefix=build/ build/fuzz-corpus

BENCH_OBJS = $(patsubst %.cpp,%.o,$(wildcard bench/memnode/*.cpp))
DIRECT_OBJS = $(addprefix src/store/,direct.o parts.o block.o)

build/memnode-bench: $(BENCH_OBJS) $(REMOTE_OBJS) $(ENGINE_OBJS) $(DIRECT_OBJS)
	$(LINK_PROGRAM)

$(BENCH_OBJS): build/flags
-include $(BENCH_OBJS:.o=.d)

MEMNODE_TOOLS = $(BENCH_OBJS) test/memnode/fuzz.o
