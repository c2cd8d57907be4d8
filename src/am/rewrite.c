/*
 * rewrite.c
 *	  Carry rows into a new file with their identities, copies included.
 *
 * VACUUM FULL and CLUSTER leave the copying to the access method.  ALTER TABLE
 * does it itself, by scanning the old table and inserting each row into a
 * transient one before it reads the next.  So when such a table is created we
 * watch for that scan, and give each insert the identity of its latest row.
 */
#include "postgres.h"

#include "access/detoast.h"
#include "access/genam.h"
#include "access/relation.h"
#include "access/rewriteheap.h"
#include "access/xact.h"
#include "commands/progress.h"
#include "executor/tuptable.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "storage/bufmgr.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"
#include "utils/tuplesort.h"

#include "am/internal.h"
#include "common/watch.h"

typedef struct Cluster
{
	Relation old;
	Relation new;
	RewriteState state;
	MemoryContext row_context;
	TransactionId oldest_xmin;
	HTAB *moved; /* MovedLarge */
	int64 written;
} Cluster;

/* A large column that is in the new table already, and that other versions may share. */
typedef struct MovedLarge
{
	Oid old_handle;
	char pointer[TOAST_POINTER_SIZE];
} MovedLarge;

/* This transaction's TippyRewrites. */
static List *rewrites;
static TippyWatch watch;

/* Called for each new relation. */
void
tippy_rewrite_note_table(Oid relid)
{
	Relation target = RelationIdGetRelation(relid);

	if (target == NULL)
		return;
	if (OidIsValid(target->rd_rel->relrewrite) && tippy_is_tippy_table(target))
	{
		Relation source = relation_open(target->rd_rel->relrewrite, NoLock);

		/* A materialized view is refreshed from its query instead. */
		if (tippy_is_tippy_table(source) && source->rd_rel->relkind == RELKIND_RELATION)
		{
			bool keeps_copies = tippy_is_shared(source) && RelationIsPermanent(target);
			MemoryContext caller = MemoryContextSwitchTo(TopTransactionContext);
			TippyRewrite *rewrite = palloc(sizeof(TippyRewrite));

			*rewrite = (TippyRewrite){.target = relid, .source = tippy_space_of(source), .keeps_copies = keeps_copies};
			tippy_watch_arm(watch);
			rewrites = lcons(rewrite, rewrites);
			MemoryContextSwitchTo(caller);
		}
		relation_close(source, NoLock);
	}
	RelationClose(target);
}

/* The rewrite that a new scan of this table would feed.  One that failed or is over has lost its target. */
TippyRewrite *
tippy_rewrite_awaiting(Relation source)
{
	ListCell *cell;

	foreach (cell, rewrites)
	{
		TippyRewrite *rewrite = lfirst(cell);

		if (rewrite->scan == NULL && tippy_same_space(rewrite->source, tippy_space_of(source)) &&
			SearchSysCacheExists1(RELOID, ObjectIdGetDatum(rewrite->target)))
			return rewrite;
	}
	return NULL;
}

TippyRewrite *
tippy_rewrite_of_scan(TableScanDesc scan)
{
	ListCell *cell;

	/* The newest comes first, before any that failed with a scan at the same address. */
	foreach (cell, rewrites)
		if (((TippyRewrite *) lfirst(cell))->scan == scan)
			return lfirst(cell);
	elog(ERROR, "scan feeds no rewrite");
}

TippyRewrite *
tippy_rewrite_filling(Relation target)
{
	ListCell *cell;

	foreach (cell, rewrites)
	{
		TippyRewrite *rewrite = lfirst(cell);

		if (rewrite->target == RelationGetRelid(target) && rewrite->scan != NULL)
			return rewrite;
	}
	return NULL;
}

static void
forget_rewrites(XactEvent event)
{
	rewrites = NIL;
}

/* The handle of a large column, if that is what the value is. */
static bool
handle_of(TupleDesc desc, int i, const Datum *values, const bool *isnull, Oid *handle)
{
	struct varatt_external pointer;

	if (isnull[i] || TupleDescAttr(desc, i)->attlen != -1 || !VARATT_IS_EXTERNAL_ONDISK(DatumGetPointer(values[i])))
		return false;
	VARATT_EXTERNAL_GET_POINTER(pointer, DatumGetPointer(values[i]));
	*handle = pointer.va_valueid;
	return true;
}

/* Might the rewrite keep a predecessor or a successor of this version? */
static bool
has_kept_relatives(Cluster *cluster, HeapTupleHeader header)
{
	return (!(header->t_infomask & HEAP_XMAX_INVALID) && !HEAP_XMAX_IS_LOCKED_ONLY(header->t_infomask)) ||
		   ((header->t_infomask & HEAP_UPDATED) &&
			!TransactionIdPrecedes(HeapTupleHeaderGetXmin(header), cluster->oldest_xmin));
}

/* Encode a version so that it still shares large columns with the other versions of its row. */
static void
encode_sharing(Cluster *cluster, const TippyVersion *version, const Datum *old_values, bool *isnull, TippyWrite *write)
{
	TupleDesc desc = RelationGetDescr(cluster->new);
	Datum *values = palloc(desc->natts * sizeof(Datum));
	bool *unmoved = palloc(desc->natts * sizeof(bool));
	Oid handle;

	for (int i = 0; i < desc->natts; i++)
	{
		MovedLarge *moved = NULL;

		if (handle_of(desc, i, old_values, isnull, &handle))
			moved = hash_search(cluster->moved, &handle, HASH_FIND, NULL);
		values[i] = moved != NULL ? PointerGetDatum(moved->pointer) : old_values[i];
		unmoved[i] = moved == NULL;
	}
	tippy_row_encode(cluster->new, version, heap_form_tuple(desc, values, isnull),
					 heap_form_tuple(desc, values, unmoved), write);

	heap_deform_tuple(tippy_row_decode(&write->row, cluster->new->rd_rel->reltoastrelid), desc, values, isnull);
	for (int i = 0; i < desc->natts; i++)
		if (handle_of(desc, i, values, isnull, &handle) && handle_of(desc, i, old_values, isnull, &handle))
		{
			MovedLarge *moved = hash_search(cluster->moved, &handle, HASH_ENTER, NULL);

			memcpy(moved->pointer, DatumGetPointer(values[i]), TOAST_POINTER_SIZE);
		}
}

/*
 * Write a version, whose header is its old stub's, to the new table.  The row
 * is formed anew: the catalog is about to forget the defaults of added columns,
 * and dropped columns should give up their space.
 */
static void
write_version(Cluster *cluster, HeapTuple old_row, const TippyRowId *id)
{
	MemoryContext caller = MemoryContextSwitchTo(cluster->row_context);
	TupleDesc desc = RelationGetDescr(cluster->new);
	Datum *values = palloc(desc->natts * sizeof(Datum));
	bool *isnull = palloc(desc->natts * sizeof(bool));
	TippyVersion version = {*id, tippy_clock_next()};
	TippyWrite write;

	heap_deform_tuple(old_row, RelationGetDescr(cluster->old), values, isnull);
	for (int i = 0; i < desc->natts; i++)
		isnull[i] |= TupleDescAttr(desc, i)->attisdropped;
	if (HeapTupleHasExternal(old_row) && has_kept_relatives(cluster, old_row->t_data))
		encode_sharing(cluster, &version, values, isnull, &write);
	else
		tippy_row_encode(cluster->new, &version, heap_form_tuple(desc, values, isnull), NULL, &write);
	tippy_put_writes(&write, 1);
	rewrite_heap_tuple(cluster->state, old_row, write.stub);
	tippy_log_inserts(cluster->new, TIPPY_ACTION_NONE, &write, 1, false);

	MemoryContextSwitchTo(caller);
	MemoryContextReset(cluster->row_context);
	pgstat_progress_update_param(PROGRESS_CLUSTER_HEAP_TUPLES_WRITTEN, ++cluster->written);
}

/* The identity goes through the sort behind the row's last column. */
static void
sort_version(Tuplesortstate *sort, HeapTuple row, const TippyRowId *id)
{
	HeapTupleData carrier = *row;

	carrier.t_len += sizeof(TippyRowId);
	carrier.t_data = palloc(carrier.t_len);
	memcpy(carrier.t_data, row->t_data, row->t_len);
	memcpy((char *) carrier.t_data + row->t_len, id, sizeof(TippyRowId));
	tuplesort_putheaptuple(sort, &carrier);
	pfree(carrier.t_data);
}

static void
write_sorted(Cluster *cluster, Tuplesortstate *sort)
{
	HeapTuple carrier;

	pgstat_progress_update_param(PROGRESS_CLUSTER_PHASE, PROGRESS_CLUSTER_PHASE_SORT_TUPLES);
	tuplesort_performsort(sort);
	pgstat_progress_update_param(PROGRESS_CLUSTER_PHASE, PROGRESS_CLUSTER_PHASE_WRITE_NEW_HEAP);
	while ((carrier = tuplesort_getheaptuple(sort, true)) != NULL)
	{
		TippyRowId id;

		CHECK_FOR_INTERRUPTS();
		memcpy(&id, (char *) carrier->t_data + carrier->t_len - sizeof(id), sizeof(id));
		write_version(cluster, carrier, &id);
	}
	tuplesort_end(sort);
}

static HTSV_Result
judge_version(BufferHeapTupleTableSlot *stub, TransactionId oldest_xmin)
{
	HTSV_Result verdict;

	LockBuffer(stub->buffer, BUFFER_LOCK_SHARE);
	verdict = HeapTupleSatisfiesVacuum(stub->base.tuple, oldest_xmin, stub->buffer);
	LockBuffer(stub->buffer, BUFFER_LOCK_UNLOCK);
	return verdict;
}

static void
copy_for_cluster(Relation old, Relation new, Relation index, bool use_sort, TransactionId oldest_xmin,
				 TransactionId *xid_cutoff, MultiXactId *multi_cutoff, double *kept, double *removed,
				 double *recently_dead)
{
	Cluster cluster = {.old = old, .new = new, .oldest_xmin = oldest_xmin};
	HASHCTL moved = {.keysize = sizeof(Oid), .entrysize = sizeof(MovedLarge), .hcxt = CurrentMemoryContext};
	bool follow_index = index != NULL && !use_sort;
	TupleTableSlot *slot = table_slot_create(old, NULL);
	Tuplesortstate *sort = NULL;
	IndexScanDesc by_index = NULL;
	TableScanDesc by_page = NULL;

	tippy_flight_begin();
	cluster.row_context = AllocSetContextCreate(CurrentMemoryContext, "tippy rewrite", ALLOCSET_DEFAULT_SIZES);
	cluster.moved = hash_create("tippy moved columns", 64, &moved, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
	cluster.state = begin_heap_rewrite(old, new, oldest_xmin, *xid_cutoff, *multi_cutoff);
	if (use_sort)
		sort = tuplesort_begin_cluster(RelationGetDescr(old), index, maintenance_work_mem, NULL, TUPLESORT_NONE);
	if (follow_index)
	{
		pgstat_progress_update_param(PROGRESS_CLUSTER_PHASE, PROGRESS_CLUSTER_PHASE_INDEX_SCAN_HEAP);
		pgstat_progress_update_param(PROGRESS_CLUSTER_INDEX_RELID, RelationGetRelid(index));
		by_index = tippy_index_beginscan(old, index, SnapshotAny, 0);
		index_rescan(by_index, NULL, 0, NULL, 0);
	}
	else
	{
		pgstat_progress_update_param(PROGRESS_CLUSTER_PHASE, PROGRESS_CLUSTER_PHASE_SEQ_SCAN_HEAP);
		pgstat_progress_update_param(PROGRESS_CLUSTER_TOTAL_HEAP_BLKS, RelationGetNumberOfBlocks(old));
		by_page = tippy_beginscan_all(old, SnapshotAny);
	}

	while (follow_index ? index_getnext_slot(by_index, ForwardScanDirection, slot) :
						  table_scan_getnextslot(by_page, ForwardScanDirection, slot))
	{
		BufferHeapTupleTableSlot *stub = (BufferHeapTupleTableSlot *) tippy_slot_stub(slot);
		HTSV_Result verdict = judge_version(stub, oldest_xmin);

		CHECK_FOR_INTERRUPTS();
		if (!follow_index)
			pgstat_progress_update_param(PROGRESS_CLUSTER_HEAP_BLKS_SCANNED,
										 ItemPointerGetBlockNumber(&slot->tts_tid) + 1);
		if (verdict == HEAPTUPLE_DEAD)
		{
			/* This can show a predecessor, which was held back as recently dead, to be dead too. */
			int predecessors = rewrite_heap_dead_tuple(cluster.state, stub->base.tuple) ? 1 : 0;

			*removed += 1 + predecessors;
			*recently_dead -= predecessors;
			continue;
		}

		if (verdict == HEAPTUPLE_RECENTLY_DEAD || verdict == HEAPTUPLE_DELETE_IN_PROGRESS)
			*recently_dead += 1;
		*kept += 1;
		pgstat_progress_update_param(PROGRESS_CLUSTER_HEAP_TUPLES_SCANNED, (int64) *kept);
		if (sort != NULL)
			sort_version(sort, ExecFetchSlotHeapTuple(slot, false, NULL), &tippy_slot_version(slot)->id);
		else
			write_version(&cluster, ExecFetchSlotHeapTuple(slot, false, NULL), &tippy_slot_version(slot)->id);
	}

	ExecDropSingleTupleTableSlot(slot);
	if (follow_index)
		index_endscan(by_index);
	else
		table_endscan(by_page);
	if (sort != NULL)
		write_sorted(&cluster, sort);
	end_heap_rewrite(cluster.state);
	MemoryContextDelete(cluster.row_context);
	hash_destroy(cluster.moved);
	tippy_flight_end();

	/* Heap holds back some stubs until it has placed their successors, so only now are all TIDs known. */
	if (tippy_is_shared(old))
		tippy_locate_rows(new);
}

void
tippy_rewrite_init(TableAmRoutine *routine)
{
	routine->relation_copy_for_cluster = copy_for_cluster;
	tippy_watch_events(&watch, forget_rewrites);
}
