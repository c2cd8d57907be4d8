/*
 * allocator.h
 *	  Tune malloc() for a process that passes large values on.
 */
#ifndef TIPPY_ALLOCATOR_H
#define TIPPY_ALLOCATOR_H

/* From now on, keep up to 16 MB of freed memory.  Only the first call costs anything. */
extern void tippy_keep_freed_memory(void);

#endif /* TIPPY_ALLOCATOR_H */
