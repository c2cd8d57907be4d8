/*
 * mapping.h
 *	  Map shared memory into a process in stretches, ahead of its writes.
 *
 * A process takes a fault for each page of shared memory that it writes for the
 * first time.  Where many sessions append to one ring, that is about a fault for
 * each row.  One call maps a whole stretch for the price of a few faults.
 */
#ifndef TIPPY_MAPPING_H
#define TIPPY_MAPPING_H

#define TIPPY_STRETCH ((uintptr_t) 256 * 1024)
#define TIPPY_STRETCHES_KNOWN 512

/* Private to a process.  It only saves time, so it may forget. */
typedef struct TippyMapping
{
	uintptr_t start;
	uintptr_t end;
	uint32 mapped[TIPPY_STRETCHES_KNOWN]; /* numbers of stretches, plus one */
} TippyMapping;

extern void tippy_mapping_init(TippyMapping *mapping, const void *start, Size size);
extern void tippy_mapping_add(TippyMapping *mapping, uint32 stretch);

/* Call before writing these bytes of the area. */
static inline void
tippy_mapping_prepare(TippyMapping *mapping, const void *at, Size size)
{
	uintptr_t offset = (uintptr_t) at - mapping->start;

	for (uint32 stretch = offset / TIPPY_STRETCH; stretch * TIPPY_STRETCH < offset + size; stretch++)
		if (unlikely(mapping->mapped[stretch % TIPPY_STRETCHES_KNOWN] != stretch + 1))
			tippy_mapping_add(mapping, stretch);
}

#endif /* TIPPY_MAPPING_H */
