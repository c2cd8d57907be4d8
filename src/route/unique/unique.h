/*
 * unique.h
 *	  Unique and exclusion constraints that hold across nodes.
 */
#ifndef TIPPY_UNIQUE_H
#define TIPPY_UNIQUE_H

#include "executor/tuptable.h"
#include "lib/stringinfo.h"
#include "utils/relcache.h"
#include "utils/resowner.h"

#include "cluster/cluster.h"

typedef enum TippyUniqueMode
{
	TIPPY_UNIQUE_CHECK,
	TIPPY_UNIQUE_COLLECT /* keep the keys of inner scopes too, for another node */
} TippyUniqueMode;

/* A stretch of a statement, after which all its rows are in their indexes. */
typedef struct TippyUniqueScope
{
	struct TippyUniqueScope *outer;
	TippyUniqueMode mode;
	MemoryContext parent;
	ResourceOwner owner;
	struct TippyNewKeys *keys; /* NULL until there are any */
} TippyUniqueScope;

/* Leave on errors too.  Afterwards either check the scope or take all its keys. */
extern void tippy_unique_enter(TippyUniqueScope *scope, TippyUniqueMode mode);
extern void tippy_unique_leave(TippyUniqueScope *scope);
extern void tippy_unique_check(TippyUniqueScope *scope);
extern bool tippy_unique_take_keys(TippyUniqueScope *scope, StringInfo keys);

/* Add to the innermost scope what another node took from its own. */
extern void tippy_unique_adopt_keys(const StringInfoData *keys);

/* Note the keys of a row about to be written, here or on "node".  "homed": its home value names its node. */
extern void tippy_unique_note_row(Relation rel, TupleTableSlot *old, TupleTableSlot *row, bool homed);
extern void tippy_unique_note_far_row(Relation rel, TupleTableSlot *old, TupleTableSlot *row, bool homed,
									  TippyNodeId node);

/*
 * The caller has just made this value at random.  If it is the whole primary key of
 * the next row that the statement inserts, it is checked only on that row's node.
 */
extern void tippy_unique_trust(const bytea *key);

/* Set around a write here whose keys are noted elsewhere, or later.  Clear it on errors too. */
extern bool tippy_unique_ignores_rows;

/* Note a row that ON CONFLICT has inserted, save for the keys that it has checked. */
extern void tippy_unique_note_upsert(Relation rel, TupleTableSlot *row, bool homed, TippyNodeId node,
									 const List *arbiters);

/* Note the keys that a new exclusion constraint gives this node's rows. */
extern void tippy_unique_note_table(Relation rel, Relation index);

/* Do a homed row's conflicts in these indexes all lie on its node?  NIL is all the table's. */
extern bool tippy_unique_arbiters_stay_home(Relation rel, const List *arbiters);

/*
 * Might a homed row need a check on other nodes, if these columns are written?
 * They are offset by FirstLowInvalidHeapAttributeNumber; NULL is all.
 */
extern bool tippy_unique_crosses_nodes(Relation rel, const Bitmapset *columns);

#endif /* TIPPY_UNIQUE_H */
