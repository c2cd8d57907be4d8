/*
 * cursor.c
 *	  The asking end of a remote query; execute.c has the other.
 *
 * The requests, in wire.h's terms:
 *
 *		query	string SQL, int8 partial, int8 vouched; if so claims, and if
 *				not string role to check privileges as;
 *				int16 count and the parameters' types, the same for the columns
 *		open	int32 cursor, int32 level, viewpoint, query, the parameters' values
 *		fetch	int32 cursor, int32 bytes wanted
 *		close	int32 cursor
 *		execute	viewpoint, int8 commits, int32 sets, query, all their values
 *
 * Rows come back in parts: TIPPY_PART_ROWS, int32 count, values.  The reply to
 * "open" and "fetch" is int8 more, and to "execute" int64 rows processed.
 *
 * The first batch is small, for a reader that stops early.  Later ones grow, and
 * are asked for one ahead, so at most two are in memory.
 */
#include "postgres.h"

#include "access/xact.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "utils/memutils.h"

#include "common/spool.h"
#include "route/access/claims.h"
#include "route/access/ship.h"
#include "route/exec/cursor.h"
#include "route/exec/execute.h"
#include "route/rows/known.h"
#include "route/snapshot/snapshot.h"
#include "route/unique/unique.h"
#include "route/xact/call.h"
#include "route/xact/commit.h"
#include "route/xact/serial.h"

#define LARGEST_BATCH (4 * 1024 * 1024)

struct TippyCursor
{
	MemoryContext context;
	TippyNodeId node;
	TippyRemoteQuery *query;
	int32 id;				 /* 0 for an executed statement */
	TippyExchange *exchange; /* the request that is under way */
	bool more;				 /* the far cursor may still be open */
	int batch_size;
	TippyExchange *answered; /* the last request, which holds the memory of its parts */
	List *parts;			 /* those that have not been begun */
	TippySpool *spool;		 /* an executed statement's parts */
	StringInfoData part;
	int rows_left; /* in the part */
};

static TippyWireType *
put_types(StringInfo out, List *types)
{
	TippyWireType *wires = palloc(list_length(types) * sizeof(TippyWireType));
	ListCell *cell;

	pq_sendint16(out, list_length(types));
	foreach (cell, types)
	{
		tippy_wire_put_type(out, lfirst_oid(cell));
		tippy_wire_type(&wires[foreach_current_index(cell)], lfirst_oid(cell), -1);
	}
	return wires;
}

TippyRemoteQuery *
tippy_remote_query(const TippyAccess *access, const PlannedStmt *plan)
{
	TippyRemoteQuery *query = palloc(sizeof(TippyRemoteQuery));
	List *columns = tippy_access_result_types(access);
	List *params = NIL;
	ListCell *cell;

	foreach (cell, access->params)
		params = lappend_oid(params, exprType(lfirst(cell)));

	initStringInfo(&query->header);
	tippy_wire_put_string(&query->header, tippy_ship_text(access->query));
	pq_sendint8(&query->header, access->kind == TIPPY_ACCESS_AGGREGATE);
	pq_sendint8(&query->header, access->vouched);
	if (access->vouched)
		tippy_claims_put(&query->header, plan);
	else
		tippy_wire_put_string(&query->header,
							  OidIsValid(access->check_as) ? GetUserNameFromId(access->check_as, false) : "");
	query->nparams = list_length(params);
	query->params = put_types(&query->header, params);
	query->ncolumns = list_length(columns);
	query->columns = put_types(&query->header, columns);
	return query;
}

/* Finish the request with the query and its parameters, and send it. */
static TippyCursor *
start_cursor(TippyNodeId node, TippyRemoteQuery *query, const char *procedure, StringInfo request,
			 const StringInfoData *params, int flags)
{
	MemoryContext context = AllocSetContextCreate(CurrentMemoryContext, "tippy cursor", ALLOCSET_SMALL_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(context);
	TippyCursor *cursor = palloc0(sizeof(TippyCursor));

	tippy_serial_use(node);
	cursor->context = context;
	cursor->node = node;
	cursor->query = query;
	initStringInfo(&cursor->part);

	pq_sendbytes(request, query->header.data, query->header.len);
	pq_sendbytes(request, params->data, params->len);
	cursor->exchange =
		tippy_call_start(node, procedure, request, (flags & TIPPY_EXCHANGE_COMMITS) ? TIPPY_THEN_COMMIT : NULL,
						 flags | TIPPY_EXCHANGE_NOTICES);
	pfree(request->data);
	MemoryContextSwitchTo(caller);
	return cursor;
}

TippyCursor *
tippy_cursor_open(TippyNodeId node, TippyRemoteQuery *query, const TippyViewpoint *viewpoint,
				  const StringInfoData *params, int level, bool alone)
{
	static int32 last_id;
	StringInfoData request;
	TippyCursor *cursor;

	last_id = last_id % PG_INT32_MAX + 1;
	initStringInfo(&request);
	pq_sendint32(&request, last_id);
	pq_sendint32(&request, level);
	tippy_viewpoint_put(&request, viewpoint);
	cursor = start_cursor(node, query, "open", &request, params,
						  (level < GetCurrentTransactionNestLevel() ? TIPPY_EXCHANGE_READ_AHEAD : 0) |
							  (alone ? TIPPY_EXCHANGE_ALONE : 0));
	tippy_participant_keep(node, level);
	cursor->id = last_id;
	cursor->more = true;
	cursor->batch_size = TIPPY_FIRST_BATCH;
	return cursor;
}

TippyCursor *
tippy_cursor_execute(TippyNodeId node, TippyRemoteQuery *query, const TippyViewpoint *viewpoint,
					 const StringInfoData *params, int sets, bool commit)
{
	StringInfoData request;

	tippy_known_doubt();
	initStringInfo(&request);
	tippy_viewpoint_put(&request, viewpoint);
	pq_sendint8(&request, commit);
	pq_sendint32(&request, sets);
	return start_cursor(node, query, "execute", &request, params, commit ? TIPPY_EXCHANGE_COMMITS : 0);
}

/* Wait for the request under way, and return the number in its reply. */
static int64
await_answer(TippyCursor *cursor)
{
	StringInfoData message;
	int64 result = 0;

	while (tippy_exchange_next(cursor->exchange, &message))
	{
		if (message.data[0] != TIPPY_MESSAGE_PART)
			result = cursor->id != 0 ? pq_getmsgbyte(&message) : pq_getmsgint64(&message);
		else if (pq_getmsgbyte(&message) == TIPPY_PART_KEYS)
			tippy_unique_adopt_keys(&message);
		else if (cursor->id != 0)
			cursor->parts = lappend(cursor->parts, tippy_exchange_keep(cursor->exchange, &message));
		else
		{
			if (cursor->spool == NULL)
				cursor->spool = tippy_spool_create();
			tippy_spool_put(cursor->spool, &message);
		}
	}
	cursor->answered = cursor->exchange;
	cursor->exchange = NULL;
	return result;
}

uint64
tippy_cursor_finish(TippyCursor *cursor)
{
	MemoryContext caller = MemoryContextSwitchTo(cursor->context);
	uint64 processed = await_answer(cursor);

	MemoryContextSwitchTo(caller);
	return processed;
}

static TippyExchange *
send_to_cursor(TippyCursor *cursor, const char *procedure)
{
	StringInfoData request;
	TippyExchange *exchange;

	initStringInfo(&request);
	pq_sendint32(&request, cursor->id);
	pq_sendint32(&request, cursor->batch_size);
	exchange =
		tippy_call_start(cursor->node, procedure, &request, NULL, TIPPY_EXCHANGE_NOTICES | TIPPY_EXCHANGE_READ_AHEAD);
	pfree(request.data);
	return exchange;
}

static void
ask_for_batch(TippyCursor *cursor)
{
	cursor->batch_size = Min(cursor->batch_size * 8, LARGEST_BATCH);
	cursor->exchange = send_to_cursor(cursor, "fetch");
}

static void
next_batch(TippyCursor *cursor)
{
	if (cursor->answered)
		tippy_exchange_free(cursor->answered);
	cursor->answered = NULL;
	if (cursor->exchange == NULL)
		ask_for_batch(cursor);
	cursor->more = await_answer(cursor);
	if (cursor->more && cursor->batch_size > TIPPY_FIRST_BATCH)
		ask_for_batch(cursor);
}

static bool
next_part(TippyCursor *cursor)
{
	if (cursor->id == 0)
		return cursor->spool && tippy_spool_get(cursor->spool, &cursor->part);
	if (cursor->parts == NIL && cursor->more)
		next_batch(cursor);
	if (cursor->parts == NIL)
		return false;
	cursor->part = *(StringInfo) linitial(cursor->parts);
	cursor->parts = list_delete_first(cursor->parts);
	return true;
}

bool
tippy_cursor_next(TippyCursor *cursor, Datum *values, bool *nulls)
{
	if (cursor->rows_left == 0)
	{
		MemoryContext caller = MemoryContextSwitchTo(cursor->context);
		bool found = next_part(cursor);

		MemoryContextSwitchTo(caller);
		if (!found)
			return false;
		cursor->rows_left = (int) pq_getmsgint(&cursor->part, 4);
	}

	for (int i = 0; i < cursor->query->ncolumns; i++)
		values[i] = tippy_wire_get_value(&cursor->part, &cursor->query->columns[i], &nulls[i]);
	cursor->rows_left--;
	return true;
}

TippyNodeId
tippy_cursor_node(const TippyCursor *cursor)
{
	return cursor->node;
}

void
tippy_cursor_close(TippyCursor *cursor)
{
	/* An open far cursor would stand in the way of this transaction's DDL. */
	if (cursor->more && (tippy_participants() & TIPPY_NODE_BIT(cursor->node)))
		tippy_exchange_free(send_to_cursor(cursor, "close"));
	if (cursor->spool)
		tippy_spool_free(cursor->spool);
	MemoryContextDelete(cursor->context);
}
