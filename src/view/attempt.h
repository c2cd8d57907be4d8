/*
 * attempt.h
 *	  The transactions of the worker and the feeds, which outlive their errors.
 */
#ifndef TIPPY_VIEW_ATTEMPT_H
#define TIPPY_VIEW_ATTEMPT_H

#include "storage/lockdefs.h"

/* Run a function in a transaction of its own.  Returns NULL, or its error, in the current memory context. */
extern ErrorData *tippy_view_attempt(void (*work)(void *argument), void *argument);

/* Will such an error pass by itself, so that it does not count against a view? */
extern bool tippy_view_error_passes(int code);

/* For the processes that call the above: fix the settings that they rely on, and keep house between transactions. */
extern void tippy_view_process_init(void);
extern void tippy_view_process_interrupts(void);

/* Lock a relation if that takes no waiting, and else raise 55P03. */
extern void tippy_view_lock(Oid relid, LOCKMODE mode);

#endif /* TIPPY_VIEW_ATTEMPT_H */
