/*
 * parents.c
 *	  Keep the parents that new rows refer to, and which of them are locked.
 *
 * PostgreSQL checks a foreign key with a query for each row, in the order in which
 * the rows were written.  The first such query has a batch of the waiting parents
 * locked, and the others then need no round trip.  Nobody else can take a locked
 * parent away; if this transaction may have, the locks are forgotten.  Whatever
 * is not vouched for here, the query finds out by itself.
 */
#include "postgres.h"

#include "access/sysattr.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_trigger.h"
#include "commands/trigger.h"
#include "common/hashfn.h"
#include "libpq/pqformat.h"
#include "utils/datum.h"
#include "utils/fmgroids.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/resowner.h"
#include "utils/snapmgr.h"

#include "am/am.h"
#include "common/compat.h"
#include "common/spool.h"
#include "common/watch.h"
#include "constraint/parents.h"
#include "constraint/reference.h"
#include "repl/repl.h"
#include "route/xact/call.h"

#define BATCH_PARENTS 5000
#define BATCH_BYTES (8 * 1024 * 1024)
#define KEPT_BYTES (16 * 1024 * 1024)

/* One foreign key of one table. */
typedef struct Pending
{
	Oid constraint;
	TippyReference *reference; /* NULL if it is checked row by row */
	TippySpool *waiting;	   /* int8 node + 1, key; NULL if there are none */
	MemoryContext context;	   /* of "sought" */
	HTAB *sought;			   /* TippyParent, by key; NULL if there are none */
} Pending;

static TableAmRoutine next;

/* All this lasts no longer than the transaction. */
static MemoryContext context;
static MemoryContext scratch;
static List *pendings;
static bool stale; /* to be forgotten before the next use */
static TippyWatch watch;

static void
forget_locks(Pending *pending)
{
	if (pending->sought != NULL)
		MemoryContextReset(pending->context);
	pending->sought = NULL;
}

static void
forget_all_locks(void)
{
	ListCell *cell;

	foreach (cell, pendings)
		forget_locks(lfirst(cell));
}

void
tippy_parents_forget(void)
{
	ListCell *cell;

	stale = false;
	if (context == NULL)
		return;
	foreach (cell, pendings)
		if (((Pending *) lfirst(cell))->waiting != NULL)
			tippy_spool_free(((Pending *) lfirst(cell))->waiting);
	MemoryContextDelete(context);
	context = NULL;
	pendings = NIL;
}

static Pending *
pending_for(Relation rel, Oid constraint)
{
	MemoryContext caller;
	Pending *pending;
	ListCell *cell;

	if (stale)
		tippy_parents_forget();
	foreach (cell, pendings)
		if (((Pending *) lfirst(cell))->constraint == constraint)
			return lfirst(cell);

	if (context == NULL)
	{
		tippy_watch_arm(watch);
		context = AllocSetContextCreate(TopTransactionContext, "tippy foreign keys", ALLOCSET_DEFAULT_SIZES);
		scratch = AllocSetContextCreate(context, "tippy foreign key", ALLOCSET_DEFAULT_SIZES);
	}
	caller = MemoryContextSwitchTo(context);
	pending = palloc0(sizeof(Pending));
	pending->constraint = constraint;
	pending->reference = tippy_reference_read(constraint, RelationGetDescr(rel));
	pending->context = AllocSetContextCreate(context, "tippy parents", ALLOCSET_DEFAULT_SIZES);
	pendings = lappend(pendings, pending);
	MemoryContextSwitchTo(caller);
	return pending;
}

static void
add_waiting(Pending *pending, const TippyParent *parent)
{
	StringInfoData message;

	if (pending->waiting == NULL)
	{
		ResourceOwner owner = CurrentResourceOwner;

		MemoryContextSwitchTo(context);
		CurrentResourceOwner = TopTransactionResourceOwner;
		pending->waiting = tippy_spool_create();
		CurrentResourceOwner = owner;
		MemoryContextSwitchTo(scratch);
	}
	initStringInfo(&message);
	pq_sendint8(&message, parent->node + 1);
	pq_sendbytes(&message, parent->key.data, parent->key.len);
	tippy_spool_put(pending->waiting, &message);
}

/* "old" is the version before, if the key is checked only where it differs from that. */
static void
note_key(Pending *pending, TupleTableSlot *old, TupleTableSlot *row)
{
	TippyReference *reference = pending->reference;
	Datum values[INDEX_MAX_KEYS];
	bool changed = old == NULL;
	MemoryContext caller;
	TippyParent parent;

	for (int i = 0; i < reference->count; i++)
	{
		AttrNumber column = reference->columns[i];
		bool isnull;

		values[i] = slot_getattr(row, column, &isnull);
		if (isnull)
			return;
		if (!changed)
		{
			Datum before = slot_getattr(old, column, &isnull);

			changed = isnull || !datumIsEqual(before, values[i], reference->wires[i].byval, reference->wires[i].length);
		}
	}
	if (!changed)
		return;

	forget_locks(pending);
	MemoryContextReset(scratch);
	caller = MemoryContextSwitchTo(scratch);
	parent = tippy_reference_parent(reference, values);
	if (parent.node != tippy_map()->self)
		add_waiting(pending, &parent);
	MemoryContextSwitchTo(caller);
}

static bool
has_trigger(Relation rel, int side)
{
	for (int i = 0; rel->trigdesc != NULL && i < rel->trigdesc->numtriggers; i++)
		if (RI_FKey_trigger_type(rel->trigdesc->triggers[i].tgfoid) == side)
			return true;
	return false;
}

static bool
is_child(Relation rel)
{
	return has_trigger(rel, RI_TRIGGER_FK) && SessionReplicationRole != SESSION_REPLICATION_ROLE_REPLICA &&
		   !tippy_serving_peer() && tippy_is_shared_table(rel);
}

static void
note_keys(Relation rel, TupleTableSlot *old, TupleTableSlot *row)
{
	for (int i = 0; rel->trigdesc != NULL && i < rel->trigdesc->numtriggers; i++)
	{
		const Trigger *trigger = &rel->trigdesc->triggers[i];
		Pending *pending;

		if (trigger->tgfoid != F_RI_FKEY_CHECK_INS || trigger->tgenabled == TRIGGER_DISABLED)
			continue;
		pending = pending_for(rel, trigger->tgconstraint);
		if (pending->reference != NULL)
			note_key(pending, old, row);
	}
}

void
tippy_parents_note_child(Relation rel, TupleTableSlot *row)
{
	if (is_child(rel))
		note_keys(rel, NULL, row);
}

static uint32
hash_key(const void *key, Size size)
{
	const StringInfoData *bytes = key;

	return hash_bytes((const unsigned char *) bytes->data, bytes->len);
}

static int
compare_keys(const void *a, const void *b, Size size)
{
	const StringInfoData *first = a;
	const StringInfoData *second = b;

	return first->len != second->len || memcmp(first->data, second->data, first->len) != 0;
}

static void
lock_batch(Pending *pending)
{
	MemoryContext work = AllocSetContextCreate(CurrentMemoryContext, "tippy parents batch", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(work);
	List *batch = NIL;
	Size bytes = 0;
	StringInfoData message;

	if (MemoryContextMemAllocated(pending->context, true) > KEPT_BYTES)
		forget_locks(pending);
	if (pending->sought == NULL)
		pending->sought = hash_create("tippy parents", 64,
									  &(HASHCTL){.keysize = sizeof(StringInfoData),
												 .entrysize = sizeof(TippyParent),
												 .hash = hash_key,
												 .match = compare_keys,
												 .hcxt = pending->context},
									  HASH_ELEM | HASH_FUNCTION | HASH_COMPARE | HASH_CONTEXT);

	initStringInfo(&message);
	while (list_length(batch) < BATCH_PARENTS && bytes < BATCH_BYTES)
	{
		StringInfoData key;
		TippyParent *parent;

		if (!tippy_spool_get(pending->waiting, &message))
		{
			tippy_spool_free(pending->waiting);
			pending->waiting = NULL;
			break;
		}
		key = (StringInfoData){.data = message.data + 1, .len = message.len - 1};
		if (hash_search(pending->sought, &key, HASH_FIND, NULL) != NULL)
			continue;

		key.data = memcpy(MemoryContextAlloc(pending->context, key.len), key.data, key.len);
		parent = hash_search(pending->sought, &key, HASH_ENTER, NULL);
		*parent = (TippyParent){key, (uint8) message.data[0] - 1, false};
		batch = lappend(batch, parent);
		bytes += key.len;
	}

	tippy_reference_lock(pending->reference, batch);
	MemoryContextSwitchTo(caller);
	MemoryContextDelete(work);
}

static bool
vouch_for(Pending *pending, const ParamListInfoData *params)
{
	TippyReference *reference = pending->reference;
	Datum values[INDEX_MAX_KEYS];
	TippyParent wanted;

	for (int i = 0; i < reference->count; i++)
	{
		if (params->params[i].isnull || params->params[i].ptype != reference->types[i])
			return false;
		values[i] = params->params[i].value;
	}
	wanted = tippy_reference_parent(reference, values);

	while (wanted.node != tippy_map()->self)
	{
		TippyParent *parent = pending->sought ? hash_search(pending->sought, &wanted.key, HASH_FIND, NULL) : NULL;

		if (parent != NULL || pending->waiting == NULL)
			return parent != NULL && parent->locked;
		lock_batch(pending);
	}
	return false;
}

/* Several foreign keys, or partitions, may have one query. */
bool
tippy_parents_vouch(const QueryDesc *query)
{
	ListCell *cell;

	if (stale)
		tippy_parents_forget();
	foreach (cell, pendings)
	{
		Pending *pending = lfirst(cell);

		if (pending->reference != NULL && strcmp(pending->reference->query, query->sourceText) == 0 &&
			vouch_for(pending, query->params))
			return true;
	}
	return false;
}

static void
insert_row(Relation rel, TupleTableSlot *row, CommandId cid, int options, struct BulkInsertStateData *bulk)
{
	next.tuple_insert(rel, row, cid, options, bulk);
	tippy_parents_note_child(rel, row);
}

static void
insert_many(Relation rel, TupleTableSlot **rows, int count, CommandId cid, int options,
			struct BulkInsertStateData *bulk)
{
	next.multi_insert(rel, rows, count, cid, options, bulk);
	for (int i = 0; i < count; i++)
		tippy_parents_note_child(rel, rows[i]);
}

/* PostgreSQL checks a row of this transaction's whether its key has changed or not. */
static void
note_update(Relation rel, ItemPointer tid, TupleTableSlot *row)
{
	TupleTableSlot *old = table_slot_create(rel, NULL);
	bool isnull;
	bool compares = table_tuple_fetch_row_version(rel, tid, SnapshotAny, old) &&
					!TransactionIdIsCurrentTransactionId(
						DatumGetTransactionId(slot_getsysattr(old, MinTransactionIdAttributeNumber, &isnull)));

	note_keys(rel, compares ? old : NULL, row);
	ExecDropSingleTupleTableSlot(old);
}

static TM_Result
update_row(Relation rel, ItemPointer tid, TupleTableSlot *row, CommandId cid, Snapshot snapshot, Snapshot crosscheck,
		   bool wait, TM_FailureData *failure, LockTupleMode *mode, TU_UpdateIndexes *update_indexes)
{
	ItemPointerData old = *tid;
	TM_Result result = next.tuple_update(rel, tid, row, cid, snapshot, crosscheck, wait, failure, mode, update_indexes);

	if (has_trigger(rel, RI_TRIGGER_PK))
		forget_all_locks();
	if (result == TM_Ok && is_child(rel))
		note_update(rel, &old, row);
	return result;
}

static TM_Result
delete_row(Relation rel, ItemPointer tid, CommandId cid, Snapshot snapshot, Snapshot crosscheck, bool wait,
		   TM_FailureData *failure, bool moves)
{
	if (has_trigger(rel, RI_TRIGGER_PK))
		forget_all_locks();
	return next.tuple_delete(rel, tid, cid, snapshot, crosscheck, wait, failure, moves);
}

/* An abort closes the spools' files itself. */
static void
on_transaction_event(XactEvent event)
{
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
		tippy_parents_forget();
	context = NULL;
	pendings = NIL;
}

/* The savepoint may have held locks, on rows or tables, and made definitions. */
static void
on_savepoint_event(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	if (event == SUBXACT_EVENT_ABORT_SUB)
		stale = true;
}

void
tippy_parents_init(void)
{
	TableAmRoutine *routine = tippy_am_routine();

	next = *routine;
	routine->tuple_insert = insert_row;
	routine->multi_insert = insert_many;
	routine->tuple_update = update_row;
	routine->tuple_delete = delete_row;
	tippy_reference_init();
	tippy_watch_events(&watch, on_transaction_event);
	RegisterSubXactCallback(on_savepoint_event, NULL);
}
