/*
 * reduce.c
 *	  Fold signed rows into their groups.
 *
 * A group is stored as its number of rows and, for each group column, the stored
 * fields of its cell.  Each group that is touched is read once and written once,
 * and its old row in the view gives way to its new one.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/nbtree.h"
#include "catalog/pg_type.h"
#include "common/hashfn.h"
#include "executor/executor.h"
#include "nodes/nodeFuncs.h"
#include "utils/builtins.h"
#include "utils/datum.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/typcache.h"

#include "common/compat.h"
#include "store/store.h"
#include "view/aggregate.h"
#include "view/apply.h"

/* The stored columns of a cell. */
enum
{
	CELL_COUNT,
	CELL_VALUE,
	CELL_TALLY,
	CELL_COLUMNS
};

#define cell_column(number, field) (1 + (number) *CELL_COLUMNS + (field))

typedef struct GroupRow
{
	ItemPointerData tid; /* invalid unless it is stored */
	int64 number;
	int64 rows;
	TippyCell cells[FLEXIBLE_ARRAY_MEMBER];
} GroupRow;

struct TippyReducer
{
	TippyDefinition *definition;
	TippyBook *state;
	TippyResult *result;
	TippyDelta *delta;
	int count;
	TippyAggregate *aggregates;

	TupleTableSlot *stored;
	TupleTableSlot *to_store;
	MemoryContext groups_context; /* for the groups of one hash */

	EState *executor;
	TupleTableSlot *finished; /* the value of each group column */
	ExprState *having;
	List *outputs;
};

void
tippy_cell_set(const TippyAggregate *aggregate, TippyCell *cell, Datum value, bool isnull)
{
	MemoryContext caller = MemoryContextSwitchTo(cell->context);
	NullableDatum old = cell->value;

	cell->value.value = isnull ? 0 : datumCopy(value, aggregate->value->attbyval, aggregate->value->attlen);
	cell->value.isnull = isnull;
	if (!old.isnull && !aggregate->value->attbyval)
		pfree(DatumGetPointer(old.value));
	MemoryContextSwitchTo(caller);
}

static FmgrInfo *
function_info(Oid function)
{
	FmgrInfo *info = palloc(sizeof(FmgrInfo));

	fmgr_info(function, info);
	return info;
}

/* B-trees know which types' equal values are identical, since they merge those. */
static bool
has_spellings(Oid type, Oid collation)
{
	TypeCacheEntry *entry = lookup_type_cache(type, TYPECACHE_BTREE_OPFAMILY);
	Oid test = get_opfamily_proc(entry->btree_opf, entry->btree_opintype, entry->btree_opintype, BTEQUALIMAGE_PROC);

	return type == BPCHAROID || type == INTERVALOID || !OidIsValid(test) ||
		   !DatumGetBool(OidFunctionCall1Coll(test, collation, ObjectIdGetDatum(entry->btree_opintype)));
}

/* Also describes the stored columns of its cells. */
static void
prepare_aggregate(TippyAggregate *aggregate, Oid type, TupleDesc stored)
{
	const TippyGroupColumn *column = aggregate->column;
	AttrNumber first = (AttrNumber) (cell_column(aggregate->number, 0) + 1);
	RegProcedure hash;

	aggregate->input_type = getBaseType(type);
	if (column->reduction == TIPPY_GROUP_SUM || column->reduction == TIPPY_GROUP_AVERAGE)
		type = tippy_total_type(aggregate->input_type);
	else if (column->reduction == TIPPY_GROUP_EXTREME)
		tippy_extreme_prepare(aggregate);
	else if (column->reduction == TIPPY_GROUP_KEY)
	{
		if (!get_op_hash_functions(column->opno, &hash, NULL))
			elog(ERROR, "could not find a hash function for operator %u", column->opno);
		aggregate->hash = function_info(hash);
		aggregate->equality = function_info(get_opcode(column->opno));
		aggregate->has_spellings = has_spellings(aggregate->input_type, column->collation);
	}

	TupleDescInitBuiltinEntry(stored, (AttrNumber) (first + CELL_COUNT), "count", INT8OID, -1, 0);
	TupleDescInitEntry(stored, (AttrNumber) (first + CELL_VALUE), "value", type, -1, 0);
	TupleDescInitBuiltinEntry(stored, (AttrNumber) (first + CELL_TALLY), "tally", TEXTOID, -1, 0);
	aggregate->value = TupleDescAttr(stored, cell_column(aggregate->number, CELL_VALUE));
}

TippyReducer *
tippy_reduce_begin(TippyDefinition *definition, TippyBook *state, TippyResult *result)
{
	TippyReducer *reducer = palloc(sizeof(TippyReducer));
	TupleDesc incoming = ExecTypeFromTL(definition->main.query->targetList);
	TupleDesc stored = CreateTemplateTupleDesc(cell_column(incoming->natts, 0));
	List *expressions = NIL;

	*reducer = (TippyReducer){definition, state, result, tippy_delta_begin(incoming), incoming->natts};
	reducer->aggregates = palloc(reducer->count * sizeof(TippyAggregate));
	TupleDescInitBuiltinEntry(stored, 1, "rows", INT8OID, -1, 0);
	for (int i = 0; i < reducer->count; i++)
	{
		const TippyGroupColumn *column = list_nth(definition->group_columns, i);

		reducer->aggregates[i] = (TippyAggregate){column, definition->view, i, state};
		prepare_aggregate(&reducer->aggregates[i], TupleDescAttr(incoming, i)->atttypid, stored);
		expressions = lappend(expressions, column->expression);
	}

	reducer->stored = MakeSingleTupleTableSlot(stored, &TTSOpsMinimalTuple);
	reducer->to_store = MakeSingleTupleTableSlot(stored, &TTSOpsVirtual);
	reducer->groups_context = AllocSetContextCreate(CurrentMemoryContext, "tippy view groups", ALLOCSET_DEFAULT_SIZES);
	reducer->executor = CreateExecutorState();
	reducer->finished = MakeSingleTupleTableSlot(ExecTypeFromExprList(expressions), &TTSOpsVirtual);
	reducer->having = ExecPrepareQual(list_make1(definition->having), reducer->executor);
	reducer->outputs = ExecPrepareExprList(definition->outputs, reducer->executor);
	GetPerTupleExprContext(reducer->executor)->ecxt_scantuple = reducer->finished;
	return reducer;
}

void
tippy_reduce_add(TippyReducer *reducer, TupleTableSlot *row, int sign)
{
	uint32 hash = 0;

	for (int i = 0; i < reducer->count; i++)
	{
		TippyAggregate *key = &reducer->aggregates[i];

		if (key->hash != NULL)
			hash = hash_combine(hash, row->tts_isnull[i] ? 0 :
														   DatumGetUInt32(FunctionCall1Coll(
															   key->hash, key->column->collation, row->tts_values[i])));
	}
	tippy_delta_add(reducer->delta, row->tts_values, row->tts_isnull, hash, sign);
}

static bool
names_group(const TippyAggregate *aggregate)
{
	return aggregate->column->reduction == TIPPY_GROUP_KEY || aggregate->column->reduction == TIPPY_GROUP_DEPENDENT;
}

/* Add or remove the view's row for a group as it is now. */
static void
emit(TippyReducer *reducer, const GroupRow *group, int sign)
{
	ExprContext *context = GetPerTupleExprContext(reducer->executor);
	TupleTableSlot *row = ExecClearTuple(reducer->finished);
	Datum *values = palloc(list_length(reducer->outputs) * sizeof(Datum));
	bool *isnull = palloc(list_length(reducer->outputs) * sizeof(bool));
	ListCell *output;

	for (int i = 0; i < reducer->count; i++)
	{
		const TippyAggregate *aggregate = &reducer->aggregates[i];
		TippyReduction reduction = aggregate->column->reduction;
		const TippyCell *cell = &group->cells[i];

		row->tts_values[i] = reduction == TIPPY_GROUP_COUNT ? Int64GetDatum(cell->count) : cell->value.value;
		row->tts_isnull[i] =
			names_group(aggregate) ? cell->value.isnull : reduction != TIPPY_GROUP_COUNT && cell->count == 0;
		if ((reduction == TIPPY_GROUP_SUM || reduction == TIPPY_GROUP_AVERAGE) && cell->count > 0)
			row->tts_values[i] = tippy_total_result(aggregate, cell);
	}
	ExecStoreVirtualTuple(row);

	if (!ExecQual(reducer->having, context))
		return;
	foreach (output, reducer->outputs)
		values[foreach_current_index(output)] =
			ExecEvalExpr(lfirst(output), context, &isnull[foreach_current_index(output)]);
	tippy_result_add(reducer->result, values, isnull, sign);
}

static GroupRow *
make_group(TippyReducer *reducer, int64 number)
{
	MemoryContext caller = MemoryContextSwitchTo(reducer->groups_context);
	GroupRow *group = palloc0(offsetof(GroupRow, cells) + reducer->count * sizeof(TippyCell));

	ItemPointerSetInvalid(&group->tid);
	group->number = number;
	for (int i = 0; i < reducer->count; i++)
	{
		group->cells[i] = (TippyCell){.value.isnull = true, .context = reducer->groups_context, .group = number};
		initStringInfo(&group->cells[i].tally);
	}
	MemoryContextSwitchTo(caller);
	return group;
}

/* The stored groups with a hash, whose rows this takes out of the view. */
static List *
load_groups(TippyReducer *reducer, uint32 hash)
{
	SysScanDesc scan = tippy_state_scan_hash(reducer->state, reducer->definition->view, TIPPY_PART_GROUPS, hash);
	List *groups = NIL;
	HeapTuple tuple;

	while ((tuple = tippy_book_next(scan)) != NULL)
	{
		TupleTableSlot *row = tippy_state_row(reducer->state, tuple, reducer->stored);
		GroupRow *group = make_group(reducer, (int64) tippy_entry_of(tuple)->id.serial);

		group->tid = tuple->t_self;
		group->rows = DatumGetInt64(row->tts_values[0]);
		for (int i = 0; i < reducer->count; i++)
		{
			TippyCell *cell = &group->cells[i];
			text *tally = DatumGetTextPP(row->tts_values[cell_column(i, CELL_TALLY)]);

			cell->count = DatumGetInt64(row->tts_values[cell_column(i, CELL_COUNT)]);
			tippy_cell_set(&reducer->aggregates[i], cell, row->tts_values[cell_column(i, CELL_VALUE)],
						   row->tts_isnull[cell_column(i, CELL_VALUE)]);
			appendBinaryStringInfo(&cell->tally, VARDATA_ANY(tally), (int) VARSIZE_ANY_EXHDR(tally));
		}
		emit(reducer, group, -1);
		groups = lappend(groups, group);
	}
	return groups;
}

static void
store_group(TippyReducer *reducer, GroupRow *group, uint32 hash)
{
	TippyEntry entry = {reducer->definition->view, TIPPY_PART_GROUPS, hash, .id.serial = group->number};
	ItemPointer old = ItemPointerIsValid(&group->tid) ? &group->tid : NULL;
	TupleTableSlot *row = ExecClearTuple(reducer->to_store);

	memset(row->tts_isnull, false, row->tts_tupleDescriptor->natts * sizeof(bool));
	row->tts_values[0] = Int64GetDatum(group->rows);
	for (int i = 0; i < reducer->count; i++)
	{
		TippyCell *cell = &group->cells[i];

		if (reducer->aggregates[i].column->reduction == TIPPY_GROUP_EXTREME || reducer->aggregates[i].has_spellings)
			tippy_extreme_finish(&reducer->aggregates[i], cell);
		row->tts_values[cell_column(i, CELL_COUNT)] = Int64GetDatum(cell->count);
		row->tts_values[cell_column(i, CELL_VALUE)] = cell->value.value;
		row->tts_isnull[cell_column(i, CELL_VALUE)] = cell->value.isnull;
		row->tts_values[cell_column(i, CELL_TALLY)] =
			PointerGetDatum(cstring_to_text_with_len(cell->tally.data, cell->tally.len));
	}

	if (group->rows > 0 || reducer->definition->single_group)
	{
		tippy_state_put_row(reducer->state, old, &entry, ExecStoreVirtualTuple(row));
		emit(reducer, group, +1);
	}
	else if (old != NULL)
		simple_heap_delete(reducer->state->rel, old);
}

static bool
belongs(TippyReducer *reducer, const GroupRow *group, TupleTableSlot *row)
{
	for (int i = 0; i < reducer->count; i++)
	{
		TippyAggregate *key = &reducer->aggregates[i];
		NullableDatum value = group->cells[i].value;

		if (!names_group(key) || (value.isnull && row->tts_isnull[i]))
			continue;
		if (value.isnull || row->tts_isnull[i] ||
			!(key->equality != NULL ?
				  DatumGetBool(
					  FunctionCall2Coll(key->equality, key->column->collation, value.value, row->tts_values[i])) :
				  datum_image_eq(value.value, row->tts_values[i], key->value->attbyval, key->value->attlen)))
			return false;
	}
	return true;
}

static void
fold(TippyReducer *reducer, GroupRow *group, TupleTableSlot *row, int sign)
{
	if (group->rows + sign < 0)
		tippy_view_diverged(reducer->definition->view);
	for (int i = 0; i < reducer->count; i++)
	{
		TippyAggregate *aggregate = &reducer->aggregates[i];
		TippyCell *cell = &group->cells[i];

		if (names_group(aggregate) && group->rows == 0)
			tippy_cell_set(aggregate, cell, row->tts_values[i], row->tts_isnull[i]);
		if (aggregate->has_spellings && !row->tts_isnull[i])
			tippy_extreme_add(aggregate, cell, row->tts_values[i], sign);
		if (names_group(aggregate) || row->tts_isnull[i])
			continue;

		cell->count += sign;
		if (aggregate->column->reduction == TIPPY_GROUP_EXTREME)
			tippy_extreme_add(aggregate, cell, row->tts_values[i], sign);
		else if (aggregate->column->reduction != TIPPY_GROUP_COUNT)
			tippy_total_add(aggregate, cell, row->tts_values[i], sign);
	}
	group->rows += sign;
}

/* Returns the groups, with the row's if that is new. */
static List *
fold_into_group(TippyReducer *reducer, List *groups, TupleTableSlot *row, int sign)
{
	MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(reducer->executor));
	int found = 0;
	GroupRow *group;

	while (found < list_length(groups) && !belongs(reducer, list_nth(groups, found), row))
		found++;
	group = found < list_length(groups) ? list_nth(groups, found) : make_group(reducer, (int64) tippy_clock_next());
	fold(reducer, group, row, sign);
	MemoryContextSwitchTo(caller);
	ResetPerTupleExprContext(reducer->executor);
	return found < list_length(groups) ? groups : lappend(groups, group);
}

void
tippy_reduce_end(TippyReducer *reducer)
{
	MemoryContext caller = MemoryContextSwitchTo(reducer->groups_context);
	uint32 hash = 0;
	int sign;
	TupleTableSlot *row = tippy_delta_next(reducer->delta, &hash, &sign);

	/* Without GROUP BY there is one group, with hash 0, also if it has no rows. */
	for (bool owed = reducer->definition->single_group; owed || row != NULL; owed = false)
	{
		uint32 current = hash;
		List *groups = load_groups(reducer, current);
		ListCell *cell;

		if (owed && groups == NIL)
			groups = list_make1(make_group(reducer, (int64) tippy_clock_next()));
		for (; row != NULL && hash == current; row = tippy_delta_next(reducer->delta, &hash, &sign))
			groups = fold_into_group(reducer, groups, row, sign);
		foreach (cell, groups)
			store_group(reducer, lfirst(cell), current);
		MemoryContextReset(reducer->groups_context);
	}
	MemoryContextSwitchTo(caller);
	FreeExecutorState(reducer->executor);
}
