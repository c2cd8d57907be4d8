/*
 * known.h
 *	  What this transaction knows of the far rows that it has locked or written.
 */
#ifndef TIPPY_KNOWN_H
#define TIPPY_KNOWN_H

#include "access/htup.h"
#include "nodes/lockoptions.h"
#include "utils/relcache.h"

#include "route/rows/image.h"

#define TIPPY_NOT_LOCKED (-1)

typedef struct TippyKnownKey
{
	Oid table;
	ItemPointerData tid;
	uint16 zero;
} TippyKnownKey;

typedef struct TippyKnownRow
{
	TippyKnownKey key;
	uint32 era;				 /* see tippy_known_is_current() */
	int lock;				 /* the strongest LockTupleMode that we hold */
	bool visible;			 /* to the far transaction's snapshot */
	CommandId superseded_by; /* the command that updated or deleted it, if any */
	bool queued;			 /* its insertion has not been sent */
	TippyRowHeader header;	 /* under a provisional TID, once it has: the real one */

	/* Private to known.c. */
	bool lasting;
	bool resident;
	uint32 batch;
	HeapTuple tuple;
	uint32 spilled_length;
	int spilled_file;
	off_t spilled_offset;
} TippyKnownRow;

extern void tippy_known_init(void);

/* An entry is valid until the next call of tippy_known_trim().  "row" may be NULL. */
extern TippyKnownRow *tippy_known_add(Relation rel, const ItemPointerData *tid, HeapTuple row);
extern TippyKnownRow *tippy_known_find(Relation rel, const ItemPointerData *tid);

/* The row, or NULL if it was not given.  The caller must not free it. */
extern HeapTuple tippy_known_tuple(TippyKnownRow *known);

/* Far rows may have changed or lost their locks in a way that the entries do not show. */
extern void tippy_known_doubt(void);
extern bool tippy_known_is_current(const TippyKnownRow *known);

/* Keep an entry until the next batch begins. */
extern void tippy_known_begin_batch(void);
extern void tippy_known_keep(TippyKnownRow *known);

/*
 * The lock that we are sure to hold, or TIPPY_NOT_LOCKED.  Under KEY SHARE others
 * may update the row, so once its batch is over the TID may have passed to another.
 */
extern int tippy_known_lock(const TippyKnownRow *known);

/* Get back within work_mem. */
extern void tippy_known_trim(void);

#endif /* TIPPY_KNOWN_H */
