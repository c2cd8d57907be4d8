/*
 * probe.h
 *	  Ask nodes whether new keys conflict with their rows.
 */
#ifndef TIPPY_PROBE_H
#define TIPPY_PROBE_H

#include "lib/stringinfo.h"

#include "cluster/cluster.h"

/*
 * A run is some keys of one index.  In wire.h's terms:
 *
 *		int8 kind, relation table, string index, int64 the nodes to ask,
 *		and for each key: int8 the node that holds its row, the key
 */
typedef enum TippyRunKind
{
	TIPPY_RUN_IMMEDIATE,  /* the row's node has checked its own rows */
	TIPPY_RUN_DEFERRABLE, /* it has not */
	TIPPY_RUN_UNFINISHED, /* of an index that is being built, and that a node may lack */
	TIPPY_RUN_EXISTING	  /* of the rows that were there before their constraint */
} TippyRunKind;

typedef struct TippyKeyRun
{
	TippyRunKind kind;
	Oid index; /* invalid if it is unfinished and missing */
	TippyNodeSet nodes;
	StringInfoData keys;
} TippyKeyRun;

extern void tippy_probe_init(void);

/* The unique or exclusion index of that name.  If there is none, raises, or returns InvalidOid. */
extern Oid tippy_lock_constraint_index(Oid table, const char *name, bool may_lack);

/* Write a run's start, up to its nodes. */
extern void tippy_run_put_start(StringInfo out, TippyRunKind kind, Oid index);

/* Locks the index.  The keys point into the message. */
extern TippyKeyRun tippy_run_read(const StringInfoData *message);

/* Runs are gathered in a request, each after its int32 length. */
extern void tippy_probe_add(StringInfo request, const StringInfoData *run);

/* Raise the constraint's error for any key with a rival, after waiting for those that are pending. */
extern void tippy_probe(TippyNodeSet nodes, const StringInfoData *request);

/* Without waiting, leave in a deferrable run only the keys that have a live row and may have a rival. */
extern void tippy_probe_sift(TippyKeyRun *run);

/* Sift a deferrable run, and probe for what remains. */
extern void tippy_probe_again(TippyKeyRun run);

#endif /* TIPPY_PROBE_H */
