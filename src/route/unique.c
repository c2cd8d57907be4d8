/*
 * unique.c
 *	  Gather the unique keys that a statement writes, for probe.c to check.
 *
 * An index that contains the home column needs nothing more than its local
 * check, if the row follows that column: its rivals would be here too.  For any
 * other key the row is inserted first, and the other primaries are probed
 * afterwards.  Of two racing writers, at least one so finds the other.
 */
#include "postgres.h"

#include "access/genam.h"
#include "catalog/index.h"
#include "executor/executor.h"
#include "libpq/pqformat.h"
#include "port/pg_bitutils.h"
#include "utils/datum.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "am/am.h"
#include "common/compat.h"
#include "route/call.h"
#include "route/probe.h"
#include "route/spool.h"
#include "route/unique.h"

#define RUN_SIZE (256 * 1024)
#define REQUEST_SIZE (4 * 1024 * 1024)

/* One unique index, and its keys that are not yet in the spool. */
typedef struct IndexKeys
{
	Oid table;
	Oid index;
	bool has_home;
	IndexInfo *info;
	ExprState *predicate;
	TippyWireType *types;
	StringInfoData values;
} IndexKeys;

typedef struct TippyNewKeys
{
	EState *estate; /* its context holds all this */
	List *tables;	/* those whose indexes are listed */
	List *indexes;
	TippySpool *runs; /* in the form that probe.c describes; NULL if none */
	bool gathered;
} TippyNewKeys;

static TippyUniqueScope *innermost;

void
tippy_unique_enter(TippyUniqueScope *scope, TippyUniqueMode mode)
{
	*scope = (TippyUniqueScope){innermost, mode, CurrentMemoryContext, CurrentResourceOwner, NULL};
	if (innermost == NULL || innermost->mode != TIPPY_UNIQUE_COLLECT)
		innermost = scope;
}

void
tippy_unique_leave(TippyUniqueScope *scope)
{
	innermost = scope->outer;
}

static TippyNewKeys *
keys_of_innermost(void)
{
	if (innermost == NULL)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot check a unique key across nodes outside a statement"),
						errhint("Write to the table with INSERT, UPDATE or COPY.")));
	if (innermost->keys == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(innermost->parent);
		EState *estate = CreateExecutorState();

		innermost->keys = MemoryContextAllocZero(estate->es_query_cxt, sizeof(TippyNewKeys));
		innermost->keys->estate = estate;
		MemoryContextSwitchTo(caller);
	}
	return innermost->keys;
}

static void
add_run(TippyUniqueScope *scope, const StringInfoData *run)
{
	if (scope->keys->runs == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(scope->keys->estate->es_query_cxt);
		ResourceOwner owner = CurrentResourceOwner;

		CurrentResourceOwner = scope->owner;
		scope->keys->runs = tippy_spool_create();
		CurrentResourceOwner = owner;
		MemoryContextSwitchTo(caller);
	}
	tippy_spool_put(scope->keys->runs, run);
}

static void
end_run(TippyUniqueScope *scope, IndexKeys *index)
{
	StringInfoData run;

	if (index->values.len == 0)
		return;
	initStringInfo(&run);
	pq_sendint8(&run, tippy_map()->self);
	tippy_wire_put_relation(&run, index->table);
	tippy_wire_put_relation(&run, index->index);
	pq_sendbytes(&run, index->values.data, index->values.len);
	add_run(scope, &run);
	pfree(run.data);
	resetStringInfo(&index->values);
}

void
tippy_unique_adopt_keys(const StringInfoData *keys)
{
	(void) keys_of_innermost();
	add_run(innermost, keys);
}

static bool
contains_home(Relation rel, Relation index)
{
	AttrNumber home = tippy_home_column(rel);

	for (int i = 0; home != InvalidAttrNumber && i < IndexRelationGetNumberOfKeyAttributes(index); i++)
		if (index->rd_index->indkey.values[i] == home)
			return true;
	return false;
}

static void
list_indexes(TippyNewKeys *keys, Relation rel)
{
	MemoryContext caller = MemoryContextSwitchTo(keys->estate->es_query_cxt);
	ListCell *cell;

	foreach (cell, RelationGetIndexList(rel))
	{
		Relation index = index_open(lfirst_oid(cell), RowExclusiveLock);

		/* The twin that REINDEX CONCURRENTLY builds is unknown to other nodes. */
		if (index->rd_index->indisunique && index->rd_index->indisvalid)
		{
			IndexKeys *entry = palloc(sizeof(IndexKeys));

			entry->table = RelationGetRelid(rel);
			entry->index = RelationGetRelid(index);
			entry->has_home = contains_home(rel, index);
			entry->info = BuildIndexInfo(index);
			entry->predicate = ExecPrepareQual(entry->info->ii_Predicate, keys->estate);
			entry->types = tippy_probe_key_types(rel, entry->info);
			initStringInfo(&entry->values);
			keys->indexes = lappend(keys->indexes, entry);
		}
		index_close(index, NoLock);
	}
	keys->tables = lappend_oid(keys->tables, RelationGetRelid(rel));
	MemoryContextSwitchTo(caller);
}

/* Encode the row's key, unless it has none that could conflict. */
static bool
encode_key(TippyNewKeys *keys, IndexKeys *index, TupleTableSlot *row, StringInfo key)
{
	Datum values[INDEX_MAX_KEYS];
	bool nulls[INDEX_MAX_KEYS];
	ExprContext *econtext = GetPerTupleExprContext(keys->estate);

	econtext->ecxt_scantuple = row;
	if (!ExecQual(index->predicate, econtext))
		return false;

	FormIndexDatum(index->info, row, keys->estate, values, nulls);
	initStringInfo(key);
	for (int i = 0; i < index->info->ii_NumIndexKeyAttrs; i++)
	{
		if (nulls[i] && !index->info->ii_NullsNotDistinct)
			return false;
		tippy_wire_put_value(key, &index->types[i], values[i], nulls[i]);
	}
	return true;
}

void
tippy_unique_note_row(Relation rel, TupleTableSlot *old, TupleTableSlot *row, bool homed)
{
	TippyNewKeys *keys;
	MemoryContext caller;
	ListCell *cell;

	if (!rel->rd_rel->relhasindex ||
		((innermost == NULL || innermost->keys == NULL) && homed && !tippy_unique_crosses_nodes(rel, NULL)))
		return;

	keys = keys_of_innermost();
	if (!list_member_oid(keys->tables, RelationGetRelid(rel)))
		list_indexes(keys, rel);

	ResetPerTupleExprContext(keys->estate);
	caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(keys->estate));
	foreach (cell, keys->indexes)
	{
		IndexKeys *index = lfirst(cell);
		StringInfoData key;
		StringInfoData old_key;

		if (index->table != RelationGetRelid(rel) || (homed && index->has_home) || !encode_key(keys, index, row, &key))
			continue;
		if (old && encode_key(keys, index, old, &old_key) && old_key.len == key.len &&
			memcmp(old_key.data, key.data, key.len) == 0)
			continue;

		pq_sendbytes(&index->values, key.data, key.len);
		if (index->values.len >= RUN_SIZE)
			end_run(innermost, index);
	}
	MemoryContextSwitchTo(caller);
}

static bool
uses_any(Relation index, const Bitmapset *columns)
{
	if (columns == NULL || RelationGetIndexPredicate(index) != NIL)
		return true;
	for (int i = 0; i < IndexRelationGetNumberOfKeyAttributes(index); i++)
	{
		AttrNumber column = index->rd_index->indkey.values[i];

		if (column == InvalidAttrNumber || bms_is_member(column - FirstLowInvalidHeapAttributeNumber, columns))
			return true;
	}
	return false;
}

bool
tippy_unique_crosses_nodes(Relation rel, const Bitmapset *columns)
{
	List *indexes = RelationGetIndexList(rel);
	bool crosses = false;
	ListCell *cell;

	foreach (cell, indexes)
	{
		Relation index = index_open(lfirst_oid(cell), RowExclusiveLock);

		crosses |= index->rd_index->indisunique && !contains_home(rel, index) && uses_any(index, columns);
		index_close(index, NoLock);
	}
	list_free(indexes);
	return crosses;
}

bool
tippy_unique_take_keys(TippyUniqueScope *scope, StringInfo run)
{
	TippyNewKeys *keys = scope->keys;
	ListCell *cell;

	if (keys == NULL)
		return false;
	if (!keys->gathered)
		foreach (cell, keys->indexes)
			end_run(scope, lfirst(cell));
	keys->gathered = true;

	if (keys->runs && tippy_spool_get(keys->runs, run))
		return true;

	if (keys->runs)
		tippy_spool_free(keys->runs);
	FreeExecutorState(keys->estate);
	scope->keys = NULL;
	return false;
}

void
tippy_unique_check(TippyUniqueScope *scope)
{
	StringInfoData run;
	StringInfoData request;

	if (scope->keys == NULL)
		return;

	initStringInfo(&run);
	initStringInfo(&request);
	while (scope->keys != NULL)
	{
		TippyNodeSet nodes = 0;

		resetStringInfo(&request);
		pq_sendint8(&request, scope->mode == TIPPY_UNIQUE_ON_CONFLICT);
		while (request.len < REQUEST_SIZE && tippy_unique_take_keys(scope, &run))
		{
			nodes |= tippy_map()->primaries & ~TIPPY_NODE_BIT(run.data[0]);
			pq_sendint32(&request, run.len);
			pq_sendbytes(&request, run.data, run.len);
		}
		if (nodes != 0)
			tippy_call(nodes, "probe", &request, NULL);
	}
	pfree(run.data);
	pfree(request.data);
}
