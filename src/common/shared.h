/*
 * shared.h
 *	  Let each module ask for its piece of shared memory in one call.
 */
#ifndef TIPPY_SHARED_H
#define TIPPY_SHARED_H

#include "storage/lwlock.h"

typedef struct TippySharedArea
{
	const char *name; /* of the area and of its tranche of locks */
	int nlocks;

	/* Called once MaxBackends is known. */
	Size (*size)(void);

	/* Called with zeroed memory at every start, also after a crash. */
	void (*start)(void *memory, LWLockPadded *locks);
} TippySharedArea;

extern void tippy_shared_init(void);

/* Call while the library is preloaded.  The area must outlive the call. */
extern void tippy_shared_request(const TippySharedArea *area);

#endif /* TIPPY_SHARED_H */
