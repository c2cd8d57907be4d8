/*
 * rival.c
 *	  Search an index for the rows that a key conflicts with.
 *
 * A unique index is taken as an exclusion constraint whose operators are all
 * equality.  Searches use a dirty snapshot, which sees uncommitted rows, and to
 * which the access method shows no copies.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "common/hashfn.h"
#include "executor/executor.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "storage/lmgr.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "common/compat.h"
#include "common/shared.h"
#include "keys/home.h"
#include "route/unique/rival.h"

#define COUNTERS 16384

static pg_atomic_uint32 *counters;

bool
tippy_index_constrains(Relation index)
{
	return index->rd_index->indisunique || index->rd_index->indisexclusion;
}

bool
tippy_index_has_home(Relation table, Relation index)
{
	AttrNumber home = tippy_home_of(table);
	Oid *operators = NULL;
	Oid *procedures;
	uint16 *strategies;

	if (home == InvalidAttrNumber)
		return false;
	if (index->rd_index->indisexclusion)
		RelationGetExclusionInfo(index, &operators, &procedures, &strategies);
	for (int i = 0; i < IndexRelationGetNumberOfKeyAttributes(index); i++)
		if (index->rd_index->indkey.values[i] == home &&
			(operators == NULL || op_hashjoinable(operators[i], index->rd_opcintype[i])))
			return true;
	return false;
}

TippyKeyForm *
tippy_key_form(Relation table, Relation index, EState *estate)
{
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	TippyKeyForm *form = palloc(sizeof(TippyKeyForm));
	IndexInfo *info = BuildIndexInfo(index);
	bool excludes = info->ii_ExclusionOps != NULL;
	int expressions = 0;

	if (!excludes)
		BuildSpeculativeIndexInfo(index, info);
	*form = (TippyKeyForm){.index = RelationGetRelid(index),
						   .estate = estate,
						   .info = info,
						   .predicate = ExecPrepareQual(info->ii_Predicate, estate),
						   .types = palloc(info->ii_NumIndexKeyAttrs * sizeof(TippyWireType)),
						   .has_home = tippy_index_has_home(table, index),
						   .procedures = excludes ? info->ii_ExclusionProcs : info->ii_UniqueProcs,
						   .strategies = excludes ? info->ii_ExclusionStrats : info->ii_UniqueStrats};
	for (int i = 0; i < info->ii_NumIndexKeyAttrs; i++)
	{
		Oid operator= excludes ? info->ii_ExclusionOps[i] : info->ii_UniqueOps[i];
		AttrNumber column = info->ii_IndexAttrNumbers[i];

		tippy_wire_type(&form->types[i],
						column != InvalidAttrNumber ? TupleDescAttr(RelationGetDescr(table), column - 1)->atttypid :
													  exprType(list_nth(info->ii_Expressions, expressions++)),
						-1);
		form->collations[i] = index->rd_indcollation[i];
		if (op_hashjoinable(operator, form->types[i].type))
			(void) get_op_hash_functions(operator, & form->hashes[i], NULL);
	}
	MemoryContextSwitchTo(caller);
	return form;
}

static void
compute_key(TippyKeyForm *form, TupleTableSlot *row, Datum *values, bool *nulls)
{
	GetPerTupleExprContext(form->estate)->ecxt_scantuple = row;
	FormIndexDatum(form->info, row, form->estate, values, nulls);
}

bool
tippy_key_of_row(TippyKeyForm *form, TupleTableSlot *row, StringInfo key)
{
	ExprContext *econtext = GetPerTupleExprContext(form->estate);

	econtext->ecxt_scantuple = row;
	if (!ExecQual(form->predicate, econtext))
		return false;

	compute_key(form, row, form->values, form->nulls);
	for (int i = 0; i < form->info->ii_NumIndexKeyAttrs; i++)
		if (form->nulls[i] && !form->info->ii_NullsNotDistinct)
			return false;

	initStringInfo(key);
	for (int i = 0; i < form->info->ii_NumIndexKeyAttrs; i++)
		tippy_wire_put_value(key, &form->types[i], form->values[i], form->nulls[i]);
	return true;
}

TippySearch *
tippy_search_begin(Oid index)
{
	EState *estate = CreateExecutorState();
	MemoryContext caller = MemoryContextSwitchTo(estate->es_query_cxt);
	TippySearch *search = palloc0(sizeof(TippySearch));

	search->index = index_open(index, NoLock);
	search->table = table_open(search->index->rd_index->indrelid, NoLock);
	search->form = tippy_key_form(search->table, search->index, estate);
	search->row = table_slot_create(search->table, NULL);
	MemoryContextSwitchTo(caller);
	return search;
}

void
tippy_search_end(TippySearch *search)
{
	ExecDropSingleTupleTableSlot(search->row);
	index_close(search->index, NoLock);
	table_close(search->table, NoLock);
	FreeExecutorState(search->form->estate);
}

static int
key_columns(const TippySearch *search)
{
	return IndexRelationGetNumberOfKeyAttributes(search->index);
}

/* What is made for one key lasts until the next is read. */
static MemoryContext
enter_key_context(TippySearch *search)
{
	return MemoryContextSwitchTo(GetPerTupleMemoryContext(search->form->estate));
}

void
tippy_search_read_key(TippySearch *search, StringInfo message)
{
	int start = message->cursor;
	MemoryContext caller = enter_key_context(search);

	CHECK_FOR_INTERRUPTS();
	ResetPerTupleExprContext(search->form->estate);
	for (int i = 0; i < key_columns(search); i++)
		search->values[i] = tippy_wire_get_value(message, &search->form->types[i], &search->nulls[i]);
	search->key = (StringInfoData){.data = message->data + start, .len = message->cursor - start};
	MemoryContextSwitchTo(caller);
}

static bool
conflicts_in(const TippySearch *search, int column, Datum value)
{
	return DatumGetBool(OidFunctionCall2Coll(search->form->procedures[column], search->index->rd_indcollation[column],
											 value, search->values[column]));
}

/* With "own", leave out the columns in which the key does not conflict with itself, as under <>. */
static IndexScanDesc
begin_scan(TippySearch *search, Snapshot dirty, bool own)
{
	ScanKeyData keys[INDEX_MAX_KEYS];
	IndexScanDesc scan;
	int count = 0;

	for (int i = 0; i < key_columns(search); i++)
		if (!own || search->nulls[i] || conflicts_in(search, i, search->values[i]))
			ScanKeyEntryInitialize(&keys[count++], search->nulls[i] ? SK_ISNULL | SK_SEARCHNULL : 0,
								   (AttrNumber) (i + 1), search->form->strategies[i], InvalidOid,
								   search->index->rd_indcollation[i], search->form->procedures[i], search->values[i]);
	InitDirtySnapshot(*dirty);
	scan = tippy_index_beginscan(search->table, search->index, dirty, count);
	index_rescan(scan, keys, count, NULL, 0);
	return scan;
}

static bool
row_conflicts(TippySearch *search)
{
	Datum values[INDEX_MAX_KEYS];
	bool nulls[INDEX_MAX_KEYS];

	compute_key(search->form, search->row, values, nulls);
	for (int i = 0; i < key_columns(search); i++)
		if (nulls[i] || !conflicts_in(search, i, values[i]))
			return false;
	return true;
}

bool
tippy_search_rival(TippySearch *search, const ItemPointerData *except)
{
	MemoryContext caller = enter_key_context(search);
	SnapshotData dirty;
	IndexScanDesc scan = begin_scan(search, &dirty, false);
	bool found = false;

	while (!found && index_getnext_slot(scan, ForwardScanDirection, search->row))
		found = (except == NULL || !ItemPointerEquals(&search->row->tts_tid, unconstify(ItemPointerData *, except))) &&
				(!scan->xs_recheck || row_conflicts(search));
	search->pending = TransactionIdIsValid(dirty.xmin) ? dirty.xmin : dirty.xmax;
	search->token = dirty.speculativeToken;
	index_endscan(scan);
	MemoryContextSwitchTo(caller);
	return found;
}

bool
tippy_search_found_ours(TippySearch *search)
{
	bool isnull;

	return TransactionIdIsCurrentTransactionId(
		DatumGetTransactionId(slot_getsysattr(search->row, MinTransactionIdAttributeNumber, &isnull)));
}

/* In a unique index, all the rows that a scan finds have the key. */
static bool
row_has_key(TippySearch *search)
{
	StringInfoData key;

	return search->form->info->ii_ExclusionOps == NULL ||
		   (tippy_key_of_row(search->form, search->row, &key) && key.len == search->key.len &&
			memcmp(key.data, search->key.data, key.len) == 0);
}

bool
tippy_search_own(TippySearch *search, ItemPointer tid)
{
	MemoryContext caller = enter_key_context(search);
	SnapshotData dirty;
	IndexScanDesc scan = begin_scan(search, &dirty, true);
	bool found = false;

	while (!found && index_getnext_slot(scan, ForwardScanDirection, search->row))
		found = tippy_search_found_ours(search) && row_has_key(search);
	*tid = search->row->tts_tid;
	index_endscan(scan);
	MemoryContextSwitchTo(caller);
	return found;
}

void
tippy_search_wait(TippySearch *search)
{
	ExecClearTuple(search->row);
	if (search->token != 0)
		SpeculativeInsertionWait(search->pending, search->token);
	else
		XactLockTableWait(search->pending, NULL, NULL, XLTW_None);
}

/* A column whose operator is no hashable equality tells no keys apart. */
pg_atomic_uint32 *
tippy_search_counter(const TippyKeyForm *form, const Datum *values, const bool *nulls)
{
	uint32 hash = murmurhash32(form->index);
	MemoryContext caller = MemoryContextSwitchTo(GetPerTupleMemoryContext(form->estate));

	for (int i = 0; i < form->info->ii_NumIndexKeyAttrs; i++)
		if (!nulls[i] && OidIsValid(form->hashes[i]))
			hash = hash_combine(hash,
								DatumGetUInt32(OidFunctionCall1Coll(form->hashes[i], form->collations[i], values[i])));
	MemoryContextSwitchTo(caller);
	return &counters[hash % COUNTERS];
}

static Size
counters_size(void)
{
	return COUNTERS * sizeof(pg_atomic_uint32);
}

static void
start_counters(void *memory, LWLockPadded *locks)
{
	counters = memory;
	for (int i = 0; i < COUNTERS; i++)
		pg_atomic_init_u32(&counters[i], 0);
}

void
tippy_rival_init(void)
{
	static const TippySharedArea area = {"tippy key counters", 0, counters_size, start_counters};

	tippy_shared_request(&area);
}
