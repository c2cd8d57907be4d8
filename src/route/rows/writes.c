/*
 * writes.c
 *	  Queue the writes of far rows, and send them in batches.
 *
 * An old row has been locked, so its write cannot lose to another transaction,
 * and the executor need not wait for the outcome.  Any other failure, such as a
 * unique violation, is raised later in the same statement.  owner.c describes
 * the messages.
 */
#include "postgres.h"

#include "access/xact.h"
#include "libpq/pqformat.h"
#include "nodes/nodeFuncs.h"
#include "utils/memutils.h"
#include "utils/rel.h"

#include "common/compat.h"
#include "common/watch.h"
#include "route/access/claims.h"
#include "route/access/wrap.h"
#include "route/rows/far.h"
#include "route/rows/known.h"
#include "route/rows/owner.h"
#include "route/rows/writes.h"
#include "route/snapshot/snapshot.h"
#include "route/xact/call.h"
#include "route/xact/serial.h"

#define BATCH_SIZE (4 * 1024 * 1024)

typedef struct Batch
{
	StringInfoData request;
	Oid table; /* of the last operation */
	TippyWireType *types;
	List *new_rows; /* TippyKnownRow */
} Batch;

/* The writes of one command at one level of savepoints. */
typedef struct Queue
{
	MemoryContext context;
	CommandId command;
	int level;
	TippyNodeSet nodes;
	Batch batches[TIPPY_MAX_NODES];
} Queue;

static TippyWriteScope *innermost;
static Queue *queue;
static BlockNumber last_provisional;
static TippyWatch watch;

/*
 * A queue may have to be sent from within a function's exception block.  If it
 * fails there, the statement that wrote it must still fail.
 */
static ErrorData *lost_error;
static int lost_level;

void
tippy_writes_enter(TippyWriteScope *scope, PlannedStmt *plan, Oid copied)
{
	*scope = (TippyWriteScope){.outer = innermost, .plan = plan, .copied = copied};
	innermost = scope;
}

void
tippy_writes_leave(TippyWriteScope *scope)
{
	innermost = scope->outer;
}

void
tippy_writes_complete(TippyWriteScope *scope)
{
	if (scope->wrote)
		tippy_far_flush();
}

void
tippy_writes_put_claims(StringInfo out)
{
	if (innermost && OidIsValid(innermost->copied))
		tippy_claims_put_insert(out, innermost->copied);
	else
		tippy_claims_put(out, innermost ? innermost->plan : NULL);
}

static void
send_queue(Queue *sent)
{
	TippyExchange *exchanges[TIPPY_MAX_NODES];
	StringInfoData reply;

	tippy_sending_level = sent->level;
	foreach_node_id (node, sent->nodes)
		exchanges[node] = tippy_call_start(node, "write", &sent->batches[node].request, NULL, TIPPY_EXCHANGE_NOTICES);
	tippy_sending_level = 0;

	foreach_node_id (node, sent->nodes)
	{
		ListCell *cell;

		tippy_call_finish(exchanges[node], &reply);
		foreach (cell, sent->batches[node].new_rows)
			((TippyKnownRow *) lfirst(cell))->header = tippy_image_get_header(&reply);
	}
}

static void
free_queue(Queue *done)
{
	ListCell *cell;

	foreach_node_id (node, done->nodes)
		foreach (cell, done->batches[node].new_rows)
			((TippyKnownRow *) lfirst(cell))->queued = false;
	MemoryContextDelete(done->context);
}

void
tippy_far_flush(void)
{
	MemoryContext caller = CurrentMemoryContext;
	Queue *sent = queue;

	if (lost_error)
		ReThrowError(lost_error);
	if (sent == NULL)
		return;

	queue = NULL;
	PG_TRY();
	{
		MemoryContextSwitchTo(sent->context);
		send_queue(sent);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(TopTransactionContext);
		tippy_sending_level = 0;
		lost_level = sent->level;
		if (lost_level < GetCurrentTransactionNestLevel())
			lost_error = CopyErrorData();
		free_queue(sent);
		PG_RE_THROW();
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
	free_queue(sent);
}

static void
begin_batch(TippyNodeId node)
{
	MemoryContext caller = MemoryContextSwitchTo(queue->context);
	StringInfo request = &queue->batches[node].request;

	tippy_serial_use(node);
	initStringInfo(request);
	tippy_viewpoint_put(request, &(TippyViewpoint){.command = queue->command});
	pq_sendint32(request, queue->command);
	tippy_writes_put_claims(request);
	queue->nodes |= TIPPY_NODE_BIT(node);
	MemoryContextSwitchTo(caller);
}

static Batch *
batch_for(Relation rel, TippyNodeId node, CommandId cid)
{
	Batch *batch;

	if (queue && (queue->command != cid || queue->level != GetCurrentTransactionNestLevel()))
		tippy_far_flush();
	if (queue == NULL)
	{
		MemoryContext context = AllocSetContextCreate(TopTransactionContext, "tippy writes", ALLOCSET_DEFAULT_SIZES);

		tippy_watch_arm(watch);
		queue = MemoryContextAllocZero(context, sizeof(Queue));
		queue->context = context;
		queue->command = cid;
		queue->level = GetCurrentTransactionNestLevel();
	}
	if (!(queue->nodes & TIPPY_NODE_BIT(node)))
		begin_batch(node);

	batch = &queue->batches[node];
	if (batch->table != RelationGetRelid(rel))
	{
		MemoryContext caller = MemoryContextSwitchTo(queue->context);

		batch->table = RelationGetRelid(rel);
		batch->types = tippy_image_types(RelationGetDescr(rel));
		pq_sendint8(&batch->request, TIPPY_FAR_OP_TABLE);
		tippy_wire_put_relation(&batch->request, batch->table);
		MemoryContextSwitchTo(caller);
	}
	return batch;
}

static bool
uses_header(Node *node, void *unused)
{
	if (node == NULL)
		return false;
	if (IsA(node, Var))
		return ((Var *) node)->varattno < 0 && ((Var *) node)->varattno != TableOidAttributeNumber;
	return expression_tree_walker(node, uses_header, NULL);
}

static bool
returns_headers(PlannedStmt *plan)
{
	ListCell *cell;

	foreach (cell, plan ? tippy_modify_plans(plan) : NIL)
		if (uses_header((Node *) lfirst_node(ModifyTable, cell)->returningLists, NULL))
			return true;
	return false;
}

static TippyKnownRow *
name_new_row(Relation rel, TippyNodeId node, Batch *batch, TupleTableSlot *row)
{
	MemoryContext caller;
	TippyKnownRow *known;
	HeapTuple tuple = rel->trigdesc ? ExecCopySlotHeapTuple(row) : NULL;

	if (last_provisional == MaxBlockNumber)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("cannot write more than %u rows of other nodes in one transaction", MaxBlockNumber)));
	ItemPointerSet(&row->tts_tid, ++last_provisional, TIPPY_FAR_PROVISIONAL + node);
	row->tts_tableOid = RelationGetRelid(rel);
	if (tuple)
		tippy_image_set_header(tuple, &(TippyRowHeader){.tid = row->tts_tid});

	known = tippy_known_add(rel, &row->tts_tid, tuple);
	known->queued = true;
	caller = MemoryContextSwitchTo(queue->context);
	batch->new_rows = lappend(batch->new_rows, known);
	MemoryContextSwitchTo(caller);
	return known;
}

/* Only the far node can tell a new row's system columns. */
static void
take_real_header(Relation rel, TippyKnownRow *known, TupleTableSlot *row)
{
	HeapTuple tuple = ExecCopySlotHeapTuple(row);
	TippyRowHeader header;

	tippy_far_flush();
	header = known->header;
	header.tid = tippy_far_tid(tippy_far_node(&row->tts_tid), &header.tid);
	tippy_image_set_header(tuple, &header);
	tippy_image_store(tuple, RelationGetRelid(rel), row);
}

static void
queue_write(Relation rel, TippyNodeId node, char operation, const ItemPointerData *old, TupleTableSlot *row,
			CommandId cid)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy far write", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);
	ItemPointerData there = old ? tippy_far_tid_there(rel, old) : (ItemPointerData){0};
	Batch *batch = batch_for(rel, node, cid);
	TippyKnownRow *known = old ? tippy_known_find(rel, old) : NULL;
	StringInfoData message;

	if (innermost && !innermost->wrote)
	{
		innermost->wrote = true;
		innermost->returns_headers = returns_headers(innermost->plan);
	}

	initStringInfo(&message);
	pq_sendint8(&message, operation);
	if (old)
		tippy_image_put_tid(&message, &there);
	if (row)
		tippy_image_put_row(&message, batch->types, row, known ? tippy_known_tuple(known) : NULL);
	pq_sendbytes(&batch->request, message.data, message.len);
	if (known)
		known->superseded_by = cid;

	tippy_known_trim();
	known = row ? name_new_row(rel, node, batch, row) : NULL;
	if (known && innermost && innermost->returns_headers)
		take_real_header(rel, known, row);
	else if (innermost == NULL || batch->request.len + list_length(batch->new_rows) * sizeof(*known) >= BATCH_SIZE)
		tippy_far_flush();

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

void
tippy_far_insert(Relation rel, TippyNodeId node, TupleTableSlot *row, CommandId cid)
{
	queue_write(rel, node, TIPPY_FAR_OP_INSERT, NULL, row, cid);
}

void
tippy_far_update(Relation rel, const ItemPointerData *old, TupleTableSlot *row, CommandId cid)
{
	queue_write(rel, tippy_far_node(old), TIPPY_FAR_OP_UPDATE, old, row, cid);
}

void
tippy_far_delete(Relation rel, const ItemPointerData *old, CommandId cid, bool moves)
{
	queue_write(rel, tippy_far_node(old), moves ? TIPPY_FAR_OP_MOVE_AWAY : TIPPY_FAR_OP_DELETE, old, NULL, cid);
}

ItemPointerData
tippy_far_tid_there(Relation rel, const ItemPointerData *far)
{
	TippyKnownRow *known;

	if (!tippy_is_provisional_tid(far))
		return (ItemPointerData){far->ip_blkid, far->ip_posid % TIPPY_FAR_STRIDE};

	known = tippy_known_find(rel, far);
	if (known && known->queued)
		tippy_far_flush();
	if (known == NULL || !ItemPointerIsValid(&known->header.tid))
		elog(ERROR, "provisional TID of table \"%s\" is not known", RelationGetRelationName(rel));
	return known->header.tid;
}

static void
on_transaction_event(XactEvent event)
{
	if (event == XACT_EVENT_PRE_COMMIT || event == XACT_EVENT_PRE_PREPARE)
	{
		if (queue || lost_error)
			elog(ERROR, "writes of far rows were left unsent");
		return;
	}
	queue = NULL;
	lost_error = NULL;
	last_provisional = 0;
}

static void
on_savepoint_event(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	int level = GetCurrentTransactionNestLevel();

	if (event == SUBXACT_EVENT_COMMIT_SUB)
	{
		lost_level = Min(lost_level, level - 1);
		if (queue)
			queue->level = Min(queue->level, level - 1);
	}
	else if (event == SUBXACT_EVENT_ABORT_SUB)
	{
		if (lost_level >= level)
			lost_error = NULL;
		if (queue && queue->level >= level)
		{
			free_queue(queue);
			queue = NULL;
		}
	}
}

void
tippy_writes_init(void)
{
	tippy_before_call_hook = tippy_far_flush;
	tippy_watch_events(&watch, on_transaction_event);
	RegisterSubXactCallback(on_savepoint_event, NULL);
}
