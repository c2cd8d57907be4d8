/*
 * allocator.c
 *	  Tune malloc() for a process that passes large values on.
 *
 * glibc returns freed memory to the kernel once that is twice the largest block
 * that it has seen.  A value that is copied three times is therefore faulted in
 * anew by every statement, which costs more than all the copying.  The limits set
 * here are those that glibc would choose by itself after one block of 8 MB.
 */
#include "postgres.h"

#ifdef __GLIBC__
#include <malloc.h>
#endif

#include "common/allocator.h"

#define LARGEST_KEPT_BLOCK (8 * 1024 * 1024)

void
tippy_keep_freed_memory(void)
{
#ifdef __GLIBC__
	static bool done;

	if (done)
		return;
	done = true;
	(void) mallopt(M_MMAP_THRESHOLD, LARGEST_KEPT_BLOCK);
	(void) mallopt(M_TRIM_THRESHOLD, 2 * LARGEST_KEPT_BLOCK);
#endif
}
