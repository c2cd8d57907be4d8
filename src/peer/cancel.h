/*
 * cancel.h
 *	  Send a cancel request without blocking.
 */
#ifndef TIPPY_CANCEL_H
#define TIPPY_CANCEL_H

#include "libpq-fe.h"

typedef struct TippyCancel TippyCancel;

/* Returns NULL if it is out of memory or threads. */
extern TippyCancel *tippy_cancel_start(PGconn *connection);

/* Once it is done, the request has been acted on or never will be: it cannot hit a later command. */
extern bool tippy_cancel_is_done(TippyCancel *cancel);

/* Give it up, done or not. */
extern void tippy_cancel_free(TippyCancel *cancel);

#endif /* TIPPY_CANCEL_H */
