/*
 * registry.h
 *	  The shared sequences, and the tables whose rows they place.
 */
#ifndef TIPPY_REGISTRY_H
#define TIPPY_REGISTRY_H

#include "nodes/pg_list.h"

#include "keys/blocks.h"

#define TIPPY_MAX_RANGES 64

typedef struct TippyRange
{
	int64 first;
	int64 last;
} TippyRange;

/* Values in order, with some slack; there is room for one range too many. */
typedef struct TippyRanges
{
	int count;
	TippyRange ranges[TIPPY_MAX_RANGES + 1];
} TippyRanges;

/* Changes with the schema: in its transaction, on every node, under an exclusive lock. */
typedef struct TippySource
{
	Oid relid;
	AttrNumber column; /* a table's home column; InvalidAttrNumber for a sequence */
	TippyToken token;
	int64 increment;
	TippyRanges unhomed; /* values of rows that the table had before, which may be anywhere */
} TippySource;

extern void tippy_registry_init(void);

/* A relation in schema tippy; InvalidOid while the extension is being created or dropped. */
extern Oid tippy_own_relid(const char *name);

/* NULL if the relation has no entry.  Cheap.  The result lasts until the next call for that relation. */
extern const TippySource *tippy_source_of(Oid relid);

/* Copies of all entries. */
extern List *tippy_sources(void);

extern void tippy_source_put(const TippySource *source);
extern void tippy_source_remove(Oid relid);

/* Adding joins the nearest ranges when there are too many. */
extern bool tippy_ranges_contain(const TippyRanges *ranges, int64 value);
extern void tippy_ranges_add(TippyRanges *ranges, TippyRange range);

/* The value of a smallint, integer or bigint. */
extern int64 tippy_integer_of(Datum value, Oid type);

#endif /* TIPPY_REGISTRY_H */
