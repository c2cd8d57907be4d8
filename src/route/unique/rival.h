/*
 * rival.h
 *	  The keys of unique and exclusion constraints, and the search for rows of
 *	  this node that conflict with one.
 */
#ifndef TIPPY_RIVAL_H
#define TIPPY_RIVAL_H

#include "nodes/execnodes.h"
#include "port/atomics.h"

#include "common/wire.h"

/* How an index's keys are made from rows.  A key travels as its columns' values. */
typedef struct TippyKeyForm
{
	Oid index;
	EState *estate;
	IndexInfo *info;
	ExprState *predicate;
	TippyWireType *types;
	bool has_home; /* rows conflict only if their home columns are equal */

	/* For each column: its operator's function and strategy, its collation, and a hash function if it has one. */
	Oid *procedures;
	uint16 *strategies;
	Oid collations[INDEX_MAX_KEYS];
	Oid hashes[INDEX_MAX_KEYS];

	/* The key that was last made. */
	Datum values[INDEX_MAX_KEYS];
	bool nulls[INDEX_MAX_KEYS];
} TippyKeyForm;

/* An open index, a key, and the last row that was found for it. */
typedef struct TippySearch
{
	Relation table;
	Relation index;
	TippyKeyForm *form;

	Datum values[INDEX_MAX_KEYS];
	bool nulls[INDEX_MAX_KEYS];
	StringInfoData key; /* the same, where it was read */

	TupleTableSlot *row;
	TransactionId pending; /* is inserting or deleting the row; or invalid */
	uint32 token;		   /* of a speculative insertion, or 0 */
} TippySearch;

extern void tippy_rival_init(void);

/* Does the index keep rows apart, and does it do so by their home column? */
extern bool tippy_index_constrains(Relation index);
extern bool tippy_index_has_home(Relation table, Relation index);

/* The form lives in the executor state, and works in its per-tuple context. */
extern TippyKeyForm *tippy_key_form(Relation table, Relation index, EState *estate);

/* Make the row's key, unless it has none that could conflict. */
extern bool tippy_key_of_row(TippyKeyForm *form, TupleTableSlot *row, StringInfo key);

/* The caller has locked the index and its table. */
extern TippySearch *tippy_search_begin(Oid index);
extern void tippy_search_end(TippySearch *search);

/* Go on to the next key of a message, which must outlast its use. */
extern void tippy_search_read_key(TippySearch *search, StringInfo message);

/* Find a row, committed or not, that conflicts with the key.  "except" may be NULL. */
extern bool tippy_search_rival(TippySearch *search, const ItemPointerData *except);

/* Did this transaction write the row that was last found? */
extern bool tippy_search_found_ours(TippySearch *search);

/* Find a live row that this transaction gave this key. */
extern bool tippy_search_own(TippySearch *search, ItemPointer tid);

/* Wait for the fate of a row that is pending.  Then search again. */
extern void tippy_search_wait(TippySearch *search);

/*
 * This node's counter for a key, which equal keys share, and some others too.  Whoever
 * searches here for a key that is written elsewhere advances it first.
 */
extern pg_atomic_uint32 *tippy_search_counter(const TippyKeyForm *form, const Datum *values, const bool *nulls);

#endif /* TIPPY_RIVAL_H */
