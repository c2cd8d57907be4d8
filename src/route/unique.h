/*
 * unique.h
 *	  Unique indexes that hold across nodes.
 */
#ifndef TIPPY_UNIQUE_H
#define TIPPY_UNIQUE_H

#include "executor/tuptable.h"
#include "lib/stringinfo.h"
#include "utils/relcache.h"
#include "utils/resowner.h"

typedef enum TippyUniqueMode
{
	TIPPY_UNIQUE_CHECK,
	TIPPY_UNIQUE_ON_CONFLICT, /* the statement would rather have handled a conflict */
	TIPPY_UNIQUE_COLLECT	  /* keep the keys of inner scopes too, for another node */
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

/* Note the keys of a row about to be written.  "homed": it follows its home column. */
extern void tippy_unique_note_row(Relation rel, TupleTableSlot *old, TupleTableSlot *row, bool homed);

/*
 * Might a homed row need a check on other nodes, if these columns are written?
 * They are offset by FirstLowInvalidHeapAttributeNumber; NULL is all.
 */
extern bool tippy_unique_crosses_nodes(Relation rel, const Bitmapset *columns);

#endif /* TIPPY_UNIQUE_H */
