# The targets for memory nodes; docs/memory-nodes.md describes them.

.PHONY: test-memnode

test-memnode:
	@MEMORY_NODE=1 $(MAKE) --no-print-directory test T="-m 'not slow and not local_disk' $(if $(filter test,$(T)),test/store test/am test/sql test/specs,$(T))"
