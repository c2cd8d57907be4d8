/*
 * mapping.c
 *	  Map shared memory into a process in stretches, ahead of its writes.
 */
#include "postgres.h"

#include <sys/mman.h>
#include <unistd.h>

#include "store/mapping.h"

void
tippy_mapping_init(TippyMapping *mapping, const void *start, Size size)
{
	*mapping = (TippyMapping){TYPEALIGN_DOWN(sysconf(_SC_PAGESIZE), start), (uintptr_t) start + size};
}

/* Shared memory that is mapped for reading is writable too, and the kernel maps that in batches.  Older ones refuse. */
void
tippy_mapping_add(TippyMapping *mapping, uint32 stretch)
{
#ifdef MADV_POPULATE_READ
	uintptr_t first = mapping->start + stretch * TIPPY_STRETCH;

	(void) madvise((void *) first, Min(TIPPY_STRETCH, mapping->end - first), MADV_POPULATE_READ);
#endif
	mapping->mapped[stretch % TIPPY_STRETCHES_KNOWN] = stretch + 1;
}
