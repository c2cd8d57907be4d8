/*
 * join.c
 *	  Bring the cluster's schema to a joining node, and open the node.
 *
 * The worker holds the keeper's schema lock in a transaction on a link of its
 * own, copies the schema and commits here, and only then has the node admitted.
 * No schema change can fall between the copy and the admission, and every later
 * one counts this node among the primaries.  Joining nodes share the lock.
 *
 * Until it is admitted a node is sent no rows, so an attempt that finds the
 * outdated copy of an earlier one drops that and starts over.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_class.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "storage/bufmgr.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "am/am.h"
#include "common/waits.h"
#include "common/wire.h"
#include "common/worker.h"
#include "ddl/ddl.h"
#include "ddl/internal.h"
#include "peer/link.h"
#include "repl/repl.h"
#include "sequence/sequence.h"

/* Each attempt has the keeper describe the whole schema, so they grow rarer. */
#define FIRST_RETRY_MS 250
#define LAST_RETRY_MS 4000

PG_FUNCTION_INFO_V1(tippy_hold_schema);
PGDLLEXPORT void tippy_join_main(Datum database);

/* The link on which the present attempt holds the schema lock. */
static TippyLink *keeper_link;

static List *
all_shared_objects(void)
{
	return list_concat(tippy_registered_objects(false), tippy_table_objects());
}

/* result := version:int64 script sequences default_privileges:sql... */
Datum
tippy_hold_schema(PG_FUNCTION_ARGS)
{
	StringInfoData result;
	ListCell *cell;

	tippy_lock_schema(ShareLock);
	pq_begintypsend(&result);
	pq_sendint64(&result, tippy_repl_schema_version());
	tippy_script_put(&result, tippy_script_for(all_shared_objects(), TIPPY_HAS_NOTHING));
	tippy_sequences_put(&result);
	foreach (cell, tippy_sql_rows("SELECT statement FROM tippy.describe_default_privileges(0) ORDER BY rank",
								  InvalidOid, NULL))
		tippy_wire_put_string(&result, linitial((List *) lfirst(cell)));
	PG_RETURN_BYTEA_P(pq_endtypsend(&result));
}

/* Lock the keeper's schema until the link is released, and return its description. */
static StringInfo
hold_schema(TippyNodeId keeper)
{
	StringInfo schema = makeStringInfo();

	keeper_link = tippy_link_acquire(keeper);
	tippy_link_add(keeper_link, "BEGIN ISOLATION LEVEL READ COMMITTED", NULL);
	tippy_link_add(keeper_link, "SET LOCAL lock_timeout = '10s'", NULL);
	tippy_link_add(keeper_link, "SELECT tippy.hold_schema()", NULL);
	tippy_link_send(keeper_link);

	while (tippy_link_next_row(keeper_link, schema))
		CHECK_FOR_INTERRUPTS();
	return schema;
}

static void
copy_materialized_rows(void)
{
	StringInfoData batch;

	tippy_link_add(keeper_link, "SELECT tippy.materialized_rows()", NULL);
	tippy_link_send(keeper_link);
	while (tippy_link_next_row(keeper_link, &batch))
	{
		tippy_matview_take_batch(&batch);
		pfree(batch.data);
	}
}

/* Admission rests on this commit. */
static void
commit_transaction(void)
{
	ForceSyncCommit();
	tippy_worker_commit();
}

static bool
has_storage(Oid relid)
{
	Relation rel = table_open(relid, AccessExclusiveLock);
	bool found = RelationGetNumberOfBlocks(rel) > 0;

	table_close(rel, NoLock);
	return found;
}

/* Undo earlier attempts, so that the registry lists nothing that the cluster lacks. */
static void
start_over(void)
{
	List *received = tippy_registered_objects(true);
	HTAB *is_received = tippy_object_set();
	ListCell *cell;

	foreach (cell, received)
		tippy_object_set_add(is_received, lfirst(cell));
	foreach (cell, tippy_table_objects())
	{
		const ObjectAddress *table = lfirst(cell);

		if (tippy_object_set_add(is_received, table) || has_storage(table->objectId))
			ereport(
				ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("cannot join an existing cluster with tippy table %s", tippy_qualified_name(table->objectId)),
				 errdetail("Only the first node of a cluster may bring tippy tables of its own."),
				 errhint("Start this server without tippy.etcd, dump and drop its tippy tables, let it join, and "
						 "restore the dump.")));
	}

	foreach (cell, tippy_registered_objects(false))
		tippy_forget_object(lfirst(cell));
	CommandCounterIncrement();
	tippy_drop_unwatched(received);
}

/* The first node's tables become the cluster's. */
static void
found_cluster(void)
{
	List *tables;
	ListCell *cell;

	tippy_worker_begin();
	tables = tippy_table_objects();
	tippy_script_register(tippy_script_for(tables, TIPPY_HAS_OTHER_SHARED));
	foreach (cell, tables)
	{
		Relation rel = table_open(((ObjectAddress *) lfirst(cell))->objectId, ShareUpdateExclusiveLock);

		tippy_locate_rows(rel);
		table_close(rel, NoLock);
	}
	tippy_follow_keys(NIL, all_shared_objects(), NULL);
	commit_transaction();

	/* Every row is here, so the keys that this node has issued do name its shards. */
	if (!tippy_cluster_admit(0, false))
		tippy_map_sync();
}

static void
run_statements(StringInfo in)
{
	TippyRoleScope scope;

	tippy_sql_begin(&scope, GetUserId());
	tippy_set_local("session_replication_role", "replica");
	while (in->cursor < in->len)
		tippy_sql_run(tippy_wire_get_string(in));
	tippy_scope_end(&scope);
}

/* Make what the rest of hold_schema()'s result describes. */
static void
copy_schema(StringInfo schema, int64 version)
{
	tippy_script_replay(tippy_script_get(schema), true);
	tippy_sequences_get(schema);
	run_statements(schema);
	tippy_repl_set_schema_version(version);
}

static bool
lock_is_good(TippyNodeId keeper, TippyNodeSet primaries)
{
	TippyReply reply;

	return tippy_lock_keeper(primaries) == keeper && !tippy_link_poll(keeper_link, &reply);
}

static void
release_keeper(void)
{
	if (keeper_link != NULL)
		tippy_link_release(keeper_link);
	keeper_link = NULL;
}

static void
join_cluster(TippyNodeId keeper)
{
	StringInfo schema = hold_schema(keeper);
	int64 version = pq_getmsgint64(schema);
	bool has_tables;

	tippy_worker_begin();
	start_over();
	copy_schema(schema, version);
	copy_materialized_rows();
	has_tables = tippy_table_objects() != NIL;
	commit_transaction();

	/* Others may be admitted meanwhile.  The lock is good while it is the keeper's and its link stands. */
	for (;;)
	{
		TippyNodeSet primaries = tippy_map()->primaries;

		if (!lock_is_good(keeper, primaries) || tippy_cluster_admit(primaries, has_tables))
			return;
		tippy_map_sync();
	}
}

static void
rejoin(bool distrust, void (*before_rebuild)(void), void (*admit)(void))
{
	TippyNodeId keeper = tippy_lock_keeper(tippy_map()->primaries);
	StringInfo schema = hold_schema(keeper);
	int64 version = pq_getmsgint64(schema);
	bool outdated;

	tippy_worker_begin();
	outdated = distrust || tippy_repl_schema_version() != version || all_shared_objects() == NIL;
	commit_transaction();

	if (outdated)
		before_rebuild();

	tippy_worker_begin();
	if (outdated)
	{
		List *own = tippy_discard_schema(all_shared_objects());

		copy_schema(schema, version);
		tippy_restore_own(own);
	}

	/* A refresh makes no new version of the schema. */
	copy_materialized_rows();
	commit_transaction();

	tippy_map_sync();
	if (!lock_is_good(keeper, tippy_map()->primaries))
		ereport(ERROR,
				(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("lost the cluster's schema lock while rejoining")));
	admit();
}

void
tippy_ddl_rejoin(bool distrust, void (*before_rebuild)(void), void (*admit)(void))
{
	if (tippy_map()->primaries == 0)
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("no node is there to describe the schema")));

	PG_TRY();
	{
		rejoin(distrust, before_rebuild, admit);
	}
	PG_FINALLY();
	{
		release_keeper();
	}
	PG_END_TRY();
}

static void
try_to_join(void)
{
	const TippyMap *map = tippy_map();

	/* If it is a primary already, an earlier attempt was cut short in its last step. */
	if (map->self != TIPPY_NO_NODE && (map->primaries & TIPPY_NODE_BIT(map->self)) != 0)
		tippy_cluster_admit(map->primaries, true);
	else if (map->primaries == 0)
		found_cluster();
	else
		join_cluster(tippy_lock_keeper(map->primaries));
}

/* Tell the log of each new reason, and the node's users of the latest. */
static void
report_failure(void)
{
	static char *last;
	ErrorData *error = CopyErrorData();
	char *text = psprintf("%s.%s%s%s%s", error->message, error->detail ? " " : "", error->detail ? error->detail : "",
						  error->hint ? " " : "", error->hint ? error->hint : "");

	if (last == NULL || strcmp(last, text) != 0)
		EmitErrorReport();
	FlushErrorState();
	AbortCurrentTransaction();

	tippy_cluster_set_join_problem(text);
	if (last != NULL)
		pfree(last);
	last = MemoryContextStrdup(TopMemoryContext, text);
}

/* Returns false if it failed. */
static bool
attempt(MemoryContext context)
{
	volatile bool succeeded = true;

	MemoryContextSwitchTo(context);
	PG_TRY();
	{
		try_to_join();
		tippy_cluster_set_join_problem(NULL);
	}
	PG_CATCH();
	{
		MemoryContextSwitchTo(context);
		report_failure();
		succeeded = false;
	}
	PG_END_TRY();

	release_keeper();
	MemoryContextSwitchTo(TopMemoryContext);
	MemoryContextReset(context);
	return succeeded;
}

void
tippy_join_main(Datum database)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "tippy join", ALLOCSET_DEFAULT_SIZES);
	long retry_ms = FIRST_RETRY_MS;

	tippy_worker_connect(DatumGetObjectId(database), BGWORKER_BYPASS_ALLOWCONN);

	/* A wait here holds up the cluster's schema changes. */
	tippy_worker_set("lock_timeout", "10s");

	while (!tippy_cluster_is_open())
	{
		CHECK_FOR_INTERRUPTS();
		if (attempt(context))
			continue;
		tippy_nap(retry_ms, TIPPY_WAIT_CLUSTER);
		retry_ms = Min(retry_ms * 2, LAST_RETRY_MS);
	}
}

void
tippy_join_init(void)
{
	tippy_cluster_register_join_worker("tippy join", "tippy_join_main");
}
