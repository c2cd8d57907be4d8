/*
 * known.c
 *	  A cache of far rows, by far TID.
 *
 * Whatever is forgotten can be asked for again.  But AFTER triggers fetch each
 * row that was written, perhaps only at commit, and that must not cost a round
 * trip a row; so for a table with triggers those rows go to a temporary file.
 */
#include "postgres.h"

#include "access/heaptoast.h"
#include "access/xact.h"
#include "miscadmin.h"
#include "storage/buffile.h"
#include "utils/hsearch.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/resowner.h"

#include "common/watch.h"
#include "route/rows/far.h"
#include "route/rows/known.h"

/* All of this lasts as long as the transaction. */
static MemoryContext context;
static HTAB *rows;
static List *residents; /* the entries that count toward work_mem */
static Size bytes_added;
static TippyWatch watch;
static BufFile *spill;
static int spill_end_file;
static off_t spill_end_offset;

static uint32 era;
static uint32 batch = 1;

TippyKnownRow *
tippy_known_find(Relation rel, const ItemPointerData *tid)
{
	TippyKnownKey key = {.table = RelationGetRelid(rel), .tid = *tid};

	return rows ? hash_search(rows, &key, HASH_FIND, NULL) : NULL;
}

static void
create_cache(void)
{
	HASHCTL control = {.keysize = sizeof(TippyKnownKey), .entrysize = sizeof(TippyKnownRow)};

	tippy_watch_arm(watch);
	control.hcxt = context = AllocSetContextCreate(TopTransactionContext, "tippy far rows", ALLOCSET_DEFAULT_SIZES);
	rows = hash_create("tippy far rows", 64, &control, HASH_ELEM | HASH_BLOBS | HASH_CONTEXT);
}

TippyKnownRow *
tippy_known_add(Relation rel, const ItemPointerData *tid, HeapTuple row)
{
	TippyKnownKey key = {.table = RelationGetRelid(rel), .tid = *tid};
	TippyKnownRow fresh = {.key = key,
						   .era = era,
						   .lock = TIPPY_NOT_LOCKED,
						   .superseded_by = InvalidCommandId,
						   .lasting = rel->trigdesc != NULL};
	TippyKnownRow *known;
	MemoryContext caller;
	bool found;

	if (rows == NULL)
		create_cache();
	if (row && HeapTupleHasExternal(row))
		row = toast_flatten_tuple(row, RelationGetDescr(rel));

	caller = MemoryContextSwitchTo(context);
	fresh.tuple = heap_copytuple(row);
	known = hash_search(rows, &key, HASH_ENTER, &found);
	if (found && known->tuple)
		heap_freetuple(known->tuple);
	if (found && tippy_known_is_current(known))
	{
		fresh.lock = tippy_known_lock(known);
		fresh.superseded_by = known->superseded_by;
		fresh.batch = known->batch;
	}
	fresh.resident = found && known->resident;
	*known = fresh;
	if (!known->resident)
		residents = lappend(residents, known);
	known->resident = true;
	MemoryContextSwitchTo(caller);

	bytes_added += sizeof(TippyKnownRow) + (row ? row->t_len : 0);
	return known;
}

static void
seek_spill(int file, off_t offset)
{
	if (BufFileSeek(spill, file, offset, SEEK_SET) != 0)
		ereport(ERROR, (errcode_for_file_access(), errmsg("could not seek in the temporary file of far rows")));
}

HeapTuple
tippy_known_tuple(TippyKnownRow *known)
{
	HeapTuple tuple;

	if (known->spilled_length == 0)
		return known->tuple;

	tuple = palloc(HEAPTUPLESIZE + known->spilled_length);
	tuple->t_len = known->spilled_length;
	tuple->t_self = known->key.tid;
	tuple->t_data = (HeapTupleHeader) ((char *) tuple + HEAPTUPLESIZE);
	seek_spill(known->spilled_file, known->spilled_offset);
	if (BufFileRead(spill, tuple->t_data, tuple->t_len) != tuple->t_len)
		ereport(ERROR, (errcode_for_file_access(), errmsg("could not read from the temporary file of far rows")));
	return tuple;
}

static void
spill_row(TippyKnownRow *known)
{
	if (spill == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(context);
		ResourceOwner owner = CurrentResourceOwner;

		CurrentResourceOwner = TopTransactionResourceOwner;
		spill = BufFileCreateTemp(false);
		CurrentResourceOwner = owner;
		MemoryContextSwitchTo(caller);
		spill_end_file = 0;
		spill_end_offset = 0;
	}
	seek_spill(spill_end_file, spill_end_offset);
	BufFileWrite(spill, known->tuple->t_data, known->tuple->t_len);
	known->spilled_length = known->tuple->t_len;
	known->spilled_file = spill_end_file;
	known->spilled_offset = spill_end_offset;
	BufFileTell(spill, &spill_end_file, &spill_end_offset);
}

static void
evict(TippyKnownRow *known)
{
	bool written = known->superseded_by != InvalidCommandId || tippy_is_provisional_tid(&known->key.tid);
	HeapTuple tuple = known->tuple;

	if (known->lasting && written && tuple)
		spill_row(known);
	known->tuple = NULL;
	known->resident = false;
	if (tuple)
		heap_freetuple(tuple);
	if (!known->lasting || !written)
		(void) hash_search(rows, &known->key, HASH_REMOVE, NULL);
}

void
tippy_known_trim(void)
{
	if (bytes_added < work_mem * (Size) 1024)
		return;

	/* The list is sound at every step, in case a write to the file fails. */
	for (int i = list_length(residents) - 1; i >= 0; i--)
	{
		TippyKnownRow *known = list_nth(residents, i);

		if (known->queued || known->batch == batch)
			continue;
		evict(known);
		lfirst(list_nth_cell(residents, i)) = llast(residents);
		residents = list_delete_last(residents);
	}
	bytes_added = 0;
}

void
tippy_known_doubt(void)
{
	era++;
}

bool
tippy_known_is_current(const TippyKnownRow *known)
{
	return known->era == era;
}

void
tippy_known_begin_batch(void)
{
	batch = Max(batch + 1, 1);
}

void
tippy_known_keep(TippyKnownRow *known)
{
	known->batch = batch;
}

int
tippy_known_lock(const TippyKnownRow *known)
{
	return known->lock > LockTupleKeyShare || known->batch == batch ? known->lock : TIPPY_NOT_LOCKED;
}

/* Deferred triggers have fired by the first event.  An abort closes the file itself. */
static void
on_transaction_event(XactEvent event)
{
	if (spill && (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE))
		BufFileClose(spill);
	spill = NULL;
	rows = NULL;
	residents = NIL;
	bytes_added = 0;
}

static void
on_savepoint_event(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		tippy_known_doubt();
}

void
tippy_known_init(void)
{
	tippy_watch_events(&watch, on_transaction_event);
	RegisterSubXactCallback(on_savepoint_event, NULL);
}
