/*
 * scratch.h
 *	  A memory context for the length of one call.
 */
#ifndef TIPPY_SCRATCH_H
#define TIPPY_SCRATCH_H

#include "utils/memutils.h"

/* Pass the result to tippy_leave_scratch(), which frees all that was allocated in between. */
static inline MemoryContext
tippy_enter_scratch(void)
{
	return MemoryContextSwitchTo(AllocSetContextCreate(CurrentMemoryContext, "tippy scratch", ALLOCSET_DEFAULT_SIZES));
}

static inline void
tippy_leave_scratch(MemoryContext caller)
{
	MemoryContextDelete(MemoryContextSwitchTo(caller));
}

#endif /* TIPPY_SCRATCH_H */
