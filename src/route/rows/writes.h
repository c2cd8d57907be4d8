/*
 * writes.h
 *	  The statement on whose behalf far rows are locked and written.
 */
#ifndef TIPPY_WRITES_H
#define TIPPY_WRITES_H

#include "lib/stringinfo.h"
#include "nodes/plannodes.h"

typedef struct TippyWriteScope
{
	struct TippyWriteScope *outer;
	PlannedStmt *plan;
	Oid copied; /* the table of a COPY FROM, which has no plan */
	bool wrote;
	bool returns_headers; /* set by the first write */
} TippyWriteScope;

extern void tippy_writes_init(void);

/* Leave on errors too.  After a success, complete the scope: that sends its writes. */
extern void tippy_writes_enter(TippyWriteScope *scope, PlannedStmt *plan, Oid copied);
extern void tippy_writes_leave(TippyWriteScope *scope);
extern void tippy_writes_complete(TippyWriteScope *scope);

/* The claims of the innermost scope. */
extern void tippy_writes_put_claims(StringInfo out);

#endif /* TIPPY_WRITES_H */
