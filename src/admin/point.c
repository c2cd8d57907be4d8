/*
 * point.c
 *	  Mark one consistent point in the WAL of all primaries.
 *
 * Each node holds up its commits, and once all do, each writes its restore point and
 * lets go.  So every point shows its node as it was at one and the same instant.  A
 * commit on several nodes may be caught between its phases; then its parts are
 * prepared, and the coordinator's decision is there or not, as after a crash.
 *
 * The cluster's records belong to the point too.  Every node stores the newest copy
 * that any had on disk when it began to hold, and so all that any had acted on.
 *
 * The work is done over links, also for this node, since it has to commit before
 * the caller's transaction does.  rewind.c has the way back.
 */
#include "postgres.h"

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "access/xlog_internal.h"
#include "commands/dbcommands.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "admin/point.h"
#include "cluster/mapfile.h"
#include "cluster/settings.h"
#include "common/bookkeeping.h"
#include "common/compat.h"
#include "common/wire.h"
#include "peer/link.h"
#include "repl/hold.h"

#define STEP_COMMAND "SELECT tippy.restore_point_step($1)"

/* A request is one of these, the point's name, and for the last the records. */
#define STEP_CHECK 'c'
#define STEP_HOLD 'h' /* answers with the node's records */
#define STEP_MARK 'm'

PG_FUNCTION_INFO_V1(tippy_create_restore_point);
PG_FUNCTION_INFO_V1(tippy_restore_point_step);

/* The point to write when this transaction has committed, if the first byte is set. */
static char pending[MAXFNAMELEN];

static Relation
open_points(LOCKMODE mode)
{
	return table_open(tippy_own_relid("restore_points"), mode);
}

char *
tippy_point_records(const char *name)
{
	Relation table = open_points(AccessShareLock);
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	TableScanDesc scan = table_beginscan(table, snapshot, 0, NULL);
	char *records = NULL;
	HeapTuple row;

	while (records == NULL && (row = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Datum values[3];
		bool nulls[3];

		heap_deform_tuple(row, RelationGetDescr(table), values, nulls);
		if (strcmp(TextDatumGetCString(values[0]), name) == 0)
			records = TextDatumGetCString(values[2]);
	}
	table_endscan(scan);
	UnregisterSnapshot(snapshot);
	table_close(table, AccessShareLock);
	return records;
}

static void
store_point(const char *name, const char *records)
{
	Relation table = open_points(RowExclusiveLock);
	Datum values[] = {CStringGetTextDatum(name), TimestampTzGetDatum(GetCurrentTimestamp()),
					  CStringGetTextDatum(records)};
	bool nulls[lengthof(values)] = {false};

	simple_heap_insert(table, heap_form_tuple(RelationGetDescr(table), values, nulls));
	table_close(table, NoLock);
}

/* The row is committed by now, and commits are still held. */
static void
on_transaction_event(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_COMMIT && pending[0] != '\0')
		XLogFlush(XLogRestorePoint(pending));
	if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE)
		pending[0] = '\0';
}

static void
check_name(const char *name)
{
	if (name[0] == '\0' || strlen(name) >= MAXFNAMELEN)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("the name of a restore point must have 1 to %d bytes", MAXFNAMELEN - 1)));
}

/* Recovery would stop at the earlier point. */
static void
check_unused(const char *name)
{
	if (tippy_point_records(name) != NULL)
		ereport(ERROR, (errcode(ERRCODE_DUPLICATE_OBJECT), errmsg("restore point \"%s\" already exists", name),
						errhint("Use another name, also after an attempt that failed.")));
}

static char *
hold(void)
{
	char *records;

	/* Commits must not wait long for a caller that is stuck, or gone. */
	(void) set_config_option("lock_timeout", "2s", PGC_SUSET, PGC_S_SESSION, GUC_ACTION_LOCAL, true, 0, false);
	(void) set_config_option("idle_in_transaction_session_timeout", "5s", PGC_SUSET, PGC_S_SESSION, GUC_ACTION_LOCAL,
							 true, 0, false);
	tippy_repl_hold_commits();

	records = tippy_mapfile_text(MyDatabaseId);
	if (records == NULL)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("this node has no copy of the cluster's records on disk")));
	return records;
}

static void
mark(const char *name, const char *records)
{
	static bool registered;

	check_unused(name);
	store_point(name, records);
	if (!registered)
		RegisterXactCallback(on_transaction_event, NULL);
	registered = true;
	strlcpy(pending, name, sizeof(pending));
}

Datum
tippy_restore_point_step(PG_FUNCTION_ARGS)
{
	bytea *argument = PG_GETARG_BYTEA_PP(0);
	StringInfoData request = {.data = VARDATA_ANY(argument), .len = (int) VARSIZE_ANY_EXHDR(argument)};
	int step = pq_getmsgbyte(&request);
	const char *name = tippy_wire_get_string(&request);

	check_name(name);
	tippy_cluster_wait_open();
	if (step == STEP_HOLD)
		PG_RETURN_TEXT_P(cstring_to_text(hold()));
	if (step == STEP_MARK)
		mark(name, tippy_wire_get_string(&request));
	else
		check_unused(name);
	PG_RETURN_NULL();
}

/* Take a step on all nodes at once.  If there are "answers", each node's is set. */
static void
take_step(TippyLink **links, TippyNodeSet nodes, char step, const char *name, const char *records, char **answers)
{
	StringInfoData request;

	initStringInfo(&request);
	pq_sendbyte(&request, step);
	tippy_wire_put_string(&request, name);
	if (step == STEP_MARK)
		tippy_wire_put_string(&request, records);

	foreach_node_id (node, nodes)
	{
		if (step == STEP_CHECK)
			tippy_link_add(links[node], "BEGIN ISOLATION LEVEL READ COMMITTED, READ WRITE", NULL);
		tippy_link_add(links[node], STEP_COMMAND, &request);
		if (step == STEP_MARK)
			tippy_link_add(links[node], "COMMIT", NULL);
		tippy_link_send(links[node]);
	}

	while (nodes != 0)
	{
		foreach_node_id (node, nodes)
		{
			TippyReply reply;

			while ((nodes & TIPPY_NODE_BIT(node)) && tippy_link_poll(links[node], &reply))
			{
				if (reply.kind == TIPPY_REPLY_ERROR || reply.kind == TIPPY_REPLY_BROKEN)
					tippy_link_report(ERROR, node, &reply);
				if (reply.kind == TIPPY_REPLY_ROW && answers != NULL)
					answers[node] = pnstrdup(reply.data.data, reply.data.len);
				if (reply.kind == TIPPY_REPLY_END)
					nodes &= ~TIPPY_NODE_BIT(node);
			}
		}
		if (nodes != 0)
			(void) tippy_link_wait(0);
	}
}

static bool
is_steady(const TippyMap *map, TippyNodeSet nodes)
{
	foreach_node_id (node, map->primaries)
		if (map->nodes[node].phase != TIPPY_LOG_SERVING)
			return false;
	return map->primaries == nodes;
}

static const char *
newest_records(char **texts, TippyNodeSet nodes, const char *prefix)
{
	TippyRecords *newest = NULL;
	const char *text = NULL;

	foreach_node_id (node, nodes)
	{
		TippyRecords *records = texts[node] != NULL ? tippy_mapfile_parse(texts[node], prefix, NULL) : NULL;

		if (records == NULL)
			ereport(ERROR,
					(errcode(ERRCODE_DATA_CORRUPTED), errmsg("the records that node \"%s\" has on disk are damaged",
															 NameStr(tippy_map()->nodes[node].name))));
		if (newest == NULL || records->changed > newest->changed)
		{
			newest = records;
			text = texts[node];
		}
	}
	if (newest == NULL || !is_steady(&newest->map, nodes))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("could not create a restore point while a node joins, leaves or hands over its shards"),
						errhint("Try again in a moment.")));
	return text;
}

static void
mark_all(const char *name)
{
	char *prefix = tippy_records_prefix(tippy_cluster, get_database_name(MyDatabaseId));
	TippyLink **links = palloc0(TIPPY_MAX_NODES * sizeof(TippyLink *));
	TippyNodeSet nodes = tippy_map()->primaries;

	PG_TRY();
	{
		char *texts[TIPPY_MAX_NODES] = {0};

		foreach_node_id (node, nodes)
			links[node] = tippy_link_acquire(node);
		take_step(links, nodes, STEP_CHECK, name, NULL, NULL);
		take_step(links, nodes, STEP_HOLD, name, NULL, texts);
		take_step(links, nodes, STEP_MARK, name, newest_records(texts, nodes, prefix), NULL);
	}
	PG_FINALLY();
	{
		foreach_node_id (node, nodes)
			if (links[node] != NULL)
				tippy_link_release(links[node]);
	}
	PG_END_TRY();
}

Datum
tippy_create_restore_point(PG_FUNCTION_ARGS)
{
	char *name = text_to_cstring(PG_GETARG_TEXT_PP(0));

	check_name(name);
	if (tippy_in_cluster())
	{
		tippy_cluster_wait_open();
		mark_all(name);
		foreach_node_id (node, tippy_map()->admitted & ~tippy_map()->primaries)
			ereport(NOTICE, (errmsg("node \"%s\" has been failed over, and has no part in this restore point",
									NameStr(tippy_map()->nodes[node].name)),
							 errhint("When you go back to the point, give that node an empty server.")));
	}
	else
		(void) DirectFunctionCall1(pg_create_restore_point, PG_GETARG_DATUM(0));
	PG_RETURN_VOID();
}
