/*
 * registry.h
 *	  The shared sequences, and the tables whose rows they place.
 */
#ifndef TIPPY_REGISTRY_H
#define TIPPY_REGISTRY_H

#include "keys/ranges.h"
#include "nodes/pg_list.h"

#include "keys/blocks.h"

/* Changes with the schema: in its transaction, on every node, under an exclusive lock. */
typedef struct TippyKeySource
{
	Oid relid;
	AttrNumber column; /* a table's home column; InvalidAttrNumber for a sequence */
	TippyToken token;
	int64 increment;
	TippyRanges unhomed; /* values of rows that the table had before, which may be anywhere */
} TippyKeySource;

extern void tippy_registry_init(void);

/* NULL if the relation has no entry.  Cheap.  The result lasts until the next call for that relation. */
extern const TippyKeySource *tippy_source_of(Oid relid);

/* Copies of all entries. */
extern List *tippy_sources(void);

extern void tippy_source_put(const TippyKeySource *source);
extern void tippy_source_remove(Oid relid);

#endif /* TIPPY_REGISTRY_H */
