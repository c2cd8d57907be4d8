/*
 * reference.h
 *	  Find and lock the parents of many foreign-key values at once.
 */
#ifndef TIPPY_REFERENCE_H
#define TIPPY_REFERENCE_H

#include "access/attnum.h"

#include "cluster/cluster.h"
#include "common/wire.h"

/* A foreign key.  Its columns are in the constraint's order. */
typedef struct TippyReference
{
	Oid parent;
	Oid index;
	int count;
	AttrNumber columns[INDEX_MAX_KEYS]; /* the child's */
	Oid types[INDEX_MAX_KEYS];			/* likewise */
	TippyWireType *wires;
	int home; /* the one that refers to the parent's home column, or -1 */

	char *query; /* with which PostgreSQL checks one value */
	StringInfoData description;
} TippyReference;

typedef struct TippyParent
{
	StringInfoData key; /* the values, as in wire.h */
	TippyNodeId node;	/* the only one that can have it, if that is known */
	bool locked;
} TippyParent;

extern void tippy_reference_init(void);

/* NULL if the parent's index cannot be searched with the child's values as they are. */
extern TippyReference *tippy_reference_read(Oid constraint, TupleDesc child);

/* No value may be null. */
extern TippyParent tippy_reference_parent(TippyReference *reference, const Datum *values);

/*
 * Lock parents FOR KEY SHARE: those on this node, and then all others in one round
 * trip.  It waits for no row, so one that it does not lock may exist all the same.
 */
extern void tippy_reference_lock(TippyReference *reference, List *parents);

#endif /* TIPPY_REFERENCE_H */
