/*
 * return.c
 *	  Make a deposed node a primary again, though one without shards as yet.
 *
 * Its tables are as its own log left them, and its heir's began from that log's
 * end.  So it need only go on with its heir's log, if the rows that differ are
 * put right: those that it changed past the end, and those of the parts that the
 * heir finished for it.  The heir sends them again, in its log.  A node that did
 * not follow its heir begins to, but only for its own shards.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/namespace.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "nodes/makefuncs.h"
#include "utils/guc.h"

#include "common/worker.h"
#include "ddl/ddl.h"
#include "failover/internal.h"
#include "repl/repl.h"
#include "route/xact/call.h"
#include "route/xact/resolve.h"
#include "store/store.h"

#define GRACE_MS 500
#define STEP_MS 5000

#define ROW_ID_SIZE (TIPPY_KEY_LEN + 8)
#define ROWS_PER_REQUEST 1000

/* What this attempt has found. */
static TippyNode deposed;
static TippyDamage *damage; /* NULL if every copy is to be built again */

/* request := schema:string name:string id... */
static void
serve_resend(StringInfo request, StringInfo reply)
{
	char *schema = pstrdup(tippy_wire_get_string(request));
	char *name = pstrdup(tippy_wire_get_string(request));
	int count = (request->len - request->cursor) / ROW_ID_SIZE;
	TippyRowId *ids = palloc(count * sizeof(TippyRowId));
	Relation rel;

	/* Rather try again than be part of a deadlock. */
	(void) set_config_option("lock_timeout", "200ms", PGC_USERSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
	rel = table_openrv_extended(makeRangeVar(schema, name, -1), RowExclusiveLock, true);
	if (rel == NULL)
		return;
	for (int i = 0; i < count; i++)
		ids[i] = tippy_get_row_id(request);
	if (tippy_is_shared_table(rel))
		tippy_repl_resend_rows(rel, ids, count);
	table_close(rel, NoLock);
}

/* reply := epoch:int64 system:int64 birth:int64 last:int64 */
static void
serve_position(StringInfo request, StringInfo reply)
{
	XLogRecPtr birth;
	XLogRecPtr last = tippy_outgoing_await(false, tippy_now_ms() + STEP_MS, &birth);

	if (XLogRecPtrIsInvalid(last))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("the log is not up to date yet")));
	pq_sendint64(reply, tippy_map()->nodes[tippy_map()->self].epoch);
	pq_sendint64(reply, GetSystemIdentifier());
	pq_sendint64(reply, birth);
	pq_sendint64(reply, last);
}

static StringInfo
call_heir(const char *procedure, StringInfo request)
{
	StringInfo reply = makeStringInfo();

	tippy_worker_begin();
	tippy_call_finish(tippy_call_start(deposed.heir, procedure, request, NULL, 0), reply);
	tippy_worker_commit();
	return reply;
}

static void
request_repair(void)
{
	StringInfoData request;
	ListCell *cell;

	initStringInfo(&request);
	foreach (cell, damage->tables)
	{
		TippyDirtyTable *table = lfirst(cell);

		for (int offset = 0; offset < table->ids.len; offset += ROWS_PER_REQUEST * ROW_ID_SIZE)
		{
			resetStringInfo(&request);
			tippy_wire_put_string(&request, table->schema);
			tippy_wire_put_string(&request, table->name);
			pq_sendbytes(&request, table->ids.data + offset,
						 Min(table->ids.len - offset, ROWS_PER_REQUEST * ROW_ID_SIZE));
			(void) call_heir("failover.resend", &request);
		}
	}
}

static void
go_on_with_heir(void)
{
	TippyLogControl log = {.revision = tippy_map()->revision};
	StringInfo reply;

	request_repair();
	reply = call_heir("failover.position", NULL);
	log.epoch = pq_getmsgint64(reply);
	log.system = pq_getmsgint64(reply);
	log.birth = pq_getmsgint64(reply);

	if (deposed.resume >= log.birth)
		tippy_source_follow_own(deposed.heir, &log, deposed.resume);
	else if (deposed.resume != 0)
		tippy_source_give_up(deposed.heir);
	if (damage->rows > 0)
		tippy_source_expect_repair(deposed.heir, pq_getmsgint64(reply));
}

static void
give_up_copies(void)
{
	TippyNodeSet members = tippy_map()->members;

	damage = NULL;
	foreach_node_id (id, members)
		tippy_source_give_up(id);
}

/* Any later change of hands has made this node's copy stale in the records, and it is built again in any case. */
static void
readmit(void)
{
	const TippyMap *map = tippy_map();

	if (damage != NULL && deposed.heir != TIPPY_NO_NODE)
	{
		const TippyNode *heir = &map->nodes[deposed.heir];

		if (!damage->boundless && heir->phase < TIPPY_LOG_SEALED &&
			(heir->followers & ~heir->stale & TIPPY_NODE_BIT(map->self)))
			go_on_with_heir();
		else
			tippy_source_give_up(deposed.heir);
	}
	if (tippy_record_return(deposed.epoch, InvalidXLogRecPtr))
		tippy_map_sync();
}

/* The heir has finished the parts of distributed commits.  It never knew of the others. */
static void
roll_back_prepared(void)
{
	ListCell *cell;

	foreach (cell, tippy_steward_query("SELECT gid FROM tippy.prepared_writers()", NULL))
	{
		tippy_worker_begin();
		tippy_finish_prepared(lfirst(cell), false);
		tippy_worker_commit();
		ereport(LOG, (errmsg("rolled back prepared transaction \"%s\", since this node was failed over",
							 (char *) lfirst(cell))));
	}
}

/* An heir that was not waited for may lack a part that its coordinator has gone on to commit. */
static bool
keep_doubtful_parts(void)
{
	XLogRecPtr birth;
	XLogRecPtr last = tippy_outgoing_await(false, tippy_now_ms() + STEP_MS, &birth);

	if (XLogRecPtrIsInvalid(last))
		return false;
	if (deposed.end != 0 && deposed.birth == birth)
	{
		tippy_worker_begin();
		tippy_lost_record_parts(&deposed, last);
		ForceSyncCommit();
		tippy_worker_commit();
	}
	return true;
}

bool
tippy_return(void)
{
	XLogRecPtr birth;
	XLogRecPtr last;
	bool doubtful_tables;

	deposed = tippy_map()->nodes[tippy_map()->self];
	if (!tippy_permits_terminate(tippy_now_ms() + GRACE_MS, tippy_now_ms() + STEP_MS) ||
		(deposed.forced && !keep_doubtful_parts()))
		return false;
	roll_back_prepared();
	last = tippy_outgoing_await(false, tippy_now_ms() + STEP_MS, &birth);
	if (XLogRecPtrIsInvalid(last))
		return false;

	damage = NULL;
	if (deposed.end != 0 && deposed.birth == birth)
	{
		tippy_worker_begin();
		damage = tippy_lost_record(&deposed, last);
		ForceSyncCommit();
		tippy_worker_commit();
	}

	/* Rows that have lost their values cannot be brought up to date, only dropped. */
	doubtful_tables = (damage != NULL && damage->schema) || tippy_store_salvage;

	/* Then it may be any older copy of the node. */
	if (damage == NULL || !tippy_log_has_entry(TIPPY_OUTGOING, deposed.end, last, false))
	{
		ereport(
			LOG,
			(errmsg(
				"this node's log does not fit the one that its heir took over, so its copies will be built again")));
		give_up_copies();
	}
	tippy_ddl_rejoin(doubtful_tables, give_up_copies, readmit);
	return tippy_map()->nodes[tippy_map()->self].phase != TIPPY_LOG_DEPOSED;
}

/* Once the log's end is recorded, others may have been told that nothing past it has committed. */
void
tippy_unseal(void)
{
	TippyNode self = tippy_map()->nodes[tippy_map()->self];
	XLogRecPtr last = InvalidXLogRecPtr;
	XLogRecPtr birth;

	if (self.caught_up != 0)
		return;
	if (self.end != 0)
	{
		if (!tippy_permits_terminate(tippy_now_ms() + GRACE_MS, tippy_now_ms() + STEP_MS))
			return;
		last = tippy_outgoing_await(false, tippy_now_ms() + STEP_MS, &birth);
		if (XLogRecPtrIsInvalid(last) || birth != self.birth)
			return;
	}
	if (tippy_record_return(self.epoch, last))
		tippy_map_sync();
}

void
tippy_return_init(void)
{
	tippy_call_register_internal("failover.resend", serve_resend);
	tippy_call_register_internal("failover.position", serve_position);
}
