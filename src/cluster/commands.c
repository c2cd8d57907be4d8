/*
 * commands.c
 *	  Join at CREATE EXTENSION, leave at DROP EXTENSION and DROP DATABASE, and
 *	  refuse to rename, move or copy a member.
 *
 * A transaction only checks and reserves.  Its commit changes the phase of the
 * database's entry, and the workers do the rest, so a rollback leaves no trace.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_class.h"
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "commands/defrem.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "storage/procarray.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "cluster/commands.h"
#include "cluster/join.h"
#include "cluster/mapfile.h"
#include "cluster/monotonic.h"
#include "cluster/placement.h"
#include "cluster/settings.h"
#include "common/identity.h"
#include "common/waits.h"
#include "common/watch.h"

#define WORKER_TIMEOUT_MS 30000
#define JOIN_PATIENCE_MS 15000
#define COPY_PATIENCE_MS 5000
#define POLL_MS 10

PG_FUNCTION_INFO_V1(tippy_prepare_to_join);

static object_access_hook_type next_object_access_hook;
static ProcessUtility_hook_type next_utility_hook;

/* What this transaction has begun.  "pending" gets the first phase if it commits, else the second. */
static TippyDatabase *pending;
static TippyPhase phase_on_commit;
static TippyPhase phase_on_abort;
static bool extension_changes;
static TippyWatch watch;
static Oid stranded_database; /* a dropped member on a server without tippy.etcd */

/* The entry that the transaction now ending has made active. */
static TippyDatabase *joining;

static void
set_pending(TippyDatabase *database, TippyPhase on_commit, TippyPhase on_abort)
{
	tippy_watch_arm(watch);
	pending = database;
	phase_on_commit = on_commit;
	phase_on_abort = on_abort;
}

static void
note_extension_change(void)
{
	tippy_watch_arm(watch);
	extension_changes = true;
	tippy_membership_set_changing(true);
}

/* The extension's script calls this. */
Datum
tippy_prepare_to_join(PG_FUNCTION_ARGS)
{
	HeapTuple tuple;

	if (!tippy_has_etcd())
		PG_RETURN_VOID();
	if (tippy_database_find(MyDatabaseId) != NULL)
		ereport(ERROR, (errcode(ERRCODE_ACTIVE_SQL_TRANSACTION),
						errmsg("cannot leave a cluster and join one in the same transaction"),
						errhint("Commit DROP EXTENSION first.")));

	tuple = SearchSysCacheCopy1(DATABASEOID, ObjectIdGetDatum(MyDatabaseId));
	if (HeapTupleIsValid(tuple) && ((Form_pg_database) GETSTRUCT(tuple))->datistemplate)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a template database cannot be a member of a cluster"),
				 errhint("Create the extension in each database that is made from it.")));

	note_extension_change();
	set_pending(tippy_database_claim(TIPPY_PHASE_RESERVED), TIPPY_PHASE_ACTIVE, TIPPY_PHASE_FREE);
	tippy_settings_check();
	tippy_join_check();
	PG_RETURN_VOID();
}

/* Right after a start, a member may not have its entry or its records yet. */
static TippyDatabase *
find_settled_entry(Oid oid)
{
	int64 deadline = tippy_now_ms() + WORKER_TIMEOUT_MS;

	while (tippy_has_etcd() && tippy_mapfile_exists(oid) && tippy_now_ms() < deadline)
	{
		TippyDatabase *database = tippy_database_find(oid);

		if (database != NULL ? database->loaded || database->problem.code != 0 : tippy_cluster_shared->scouted)
			break;
		tippy_nap(POLL_MS, TIPPY_WAIT_CLUSTER);
	}
	return tippy_database_find(oid);
}

/* Might other members need the database's rows?  No node opens before the others know it, so etcd is not needed. */
static bool
is_needed(Oid oid, TippyDatabase *database)
{
	const TippyRecords *records;
	bool needed;

	if (database == NULL || !database->loaded)
		return tippy_mapfile_exists(oid);

	LWLockAcquire(tippy_cluster_lock, LW_SHARED);
	records = &database->records;
	needed = (records->map.admitted & TIPPY_NODE_BIT(records->map.self)) &&
			 (records->map.admitted & tippy_records_others(records, records->map.self));
	LWLockRelease(tippy_cluster_lock);
	return needed;
}

/* A removed node is refused, and keeps the last records that listed it. */
static bool
was_removed(TippyDatabase *database)
{
	const TippyRecords *known = database != NULL && database->loaded && database->refused ? &database->records : NULL;
	const TippyRecords *present;
	TippyNodeId namesake;

	if (known == NULL)
		return false;
	present = tippy_records_read(known->prefix);
	namesake = tippy_records_find_node(present, tippy_node);
	return strcmp(present->cluster_id, known->cluster_id) == 0 && present->roster > known->roster &&
		   (namesake == TIPPY_NO_NODE ||
			strcmp(present->members[namesake].token, known->members[known->map.self].token) != 0);
}

static void
check_drop(Oid oid, TippyDatabase *database)
{
	if (!tippy_force_drop && is_needed(oid, database) && !was_removed(database))
		ereport(ERROR, (errcode(ERRCODE_DEPENDENT_OBJECTS_STILL_EXIST),
						errmsg("cannot take database \"%s\" out of its cluster", get_database_name(oid)),
						errdetail("Other members may need the rows that node \"%s\" holds.", tippy_node),
						errhint("Call tippy.remove_node() on another node first.  To give up the whole cluster's "
								"tables, SET tippy.force_drop = on and repeat the command on every node.")));
	tippy_watch_arm(watch);
	if (!tippy_has_etcd())
		stranded_database = oid;
}

static bool
has_workers(TippyDatabase *database)
{
	bool found = false;

	LWLockAcquire(tippy_cluster_lock, LW_SHARED);
	for (int i = 0; i < TIPPY_MAX_WORKERS; i++)
		found |= database->workers[i].pid != 0;
	LWLockRelease(tippy_cluster_lock);
	return found;
}

/* Stop a database's workers until this transaction ends. */
static void
pause_database(TippyDatabase *database)
{
	int64 deadline = tippy_now_ms() + WORKER_TIMEOUT_MS;

	set_pending(database, TIPPY_PHASE_LEAVING, TIPPY_PHASE_ACTIVE);
	tippy_database_set_phase(database, TIPPY_PHASE_PAUSED);
	while (has_workers(database))
		if (!tippy_database_wait(database, deadline))
			ereport(ERROR, (errcode(ERRCODE_OBJECT_IN_USE),
							errmsg("could not stop tippy's workers in database \"%s\"", NameStr(database->name)),
							errhint("See what they wait for in pg_stat_activity.")));
	ConditionVariableCancelSleep();
}

/* The caller has checked permissions and holds the lock that keeps new sessions out. */
static void
drop_database(Oid oid)
{
	TippyDatabase *database = find_settled_entry(oid);
	bool has_peers;

	check_drop(oid, database);
	if (database == NULL)
		return;
	pause_database(database);

	LWLockAcquire(tippy_cluster_lock, LW_SHARED);
	has_peers = database->loaded && database->records.map.members != TIPPY_NODE_BIT(database->records.map.self);
	LWLockRelease(tippy_cluster_lock);

	/* Peers keep sessions here. */
	if (has_peers)
		TerminateOtherDBBackends(oid);
}

static void
drop_extension(void)
{
	TippyDatabase *database = find_settled_entry(MyDatabaseId);

	check_drop(MyDatabaseId, database);
	note_extension_change();
	if (database != NULL)
		set_pending(database, TIPPY_PHASE_LEAVING, TIPPY_PHASE_ACTIVE);
}

static bool
is_membership_table(Oid relid)
{
	char *name = get_rel_name(relid);

	return name != NULL && strcmp(name, "membership") == 0 && relid == tippy_membership_table();
}

/* The table goes with the extension, however that is dropped. */
static void
object_accessed(ObjectAccessType access, Oid class, Oid object, int part, void *argument)
{
	if (next_object_access_hook)
		next_object_access_hook(access, class, object, part, argument);

	if (access == OAT_DROP && class == DatabaseRelationId && object != MyDatabaseId)
		drop_database(object);
	else if (access == OAT_DROP && class == RelationRelationId && part == 0 && is_membership_table(object))
		drop_extension();
}

/* Its workers keep the database in use, so PostgreSQL would refuse too, but later and without the cause. */
static void
refuse_for_member(const char *dbname, const char *verb)
{
	Oid oid = get_database_oid(dbname, true);
	TippyDatabase *database = OidIsValid(oid) && tippy_has_etcd() ? find_settled_entry(oid) : NULL;

	if (database != NULL)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot %s database \"%s\", which is a member of a cluster", verb, dbname),
						errhint("Create a new database, and fill it with pg_dump.")));
}

/* A member that was renamed on a server without tippy.etcd is refused until it has its name back. */
static void
rename_database(const char *dbname)
{
	Oid oid = get_database_oid(dbname, true);
	TippyDatabase *database = OidIsValid(oid) && tippy_has_etcd() ? find_settled_entry(oid) : NULL;

	if (database != NULL && database->refused && !database->loaded && superuser())
	{
		pause_database(database);
		phase_on_commit = TIPPY_PHASE_FREE;
	}
	else
		refuse_for_member(dbname, "rename");
}

static DefElem *
find_option(List *options, const char *name)
{
	ListCell *cell;

	foreach (cell, options)
		if (strcmp(lfirst_node(DefElem, cell)->defname, name) == 0 && lfirst_node(DefElem, cell)->arg != NULL)
			return lfirst(cell);
	return NULL;
}

static void
process_utility(PlannedStmt *planned, const char *query, bool read_only_tree, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	Node *statement = planned->utilityStmt;

	if (IsA(statement, RenameStmt) && ((RenameStmt *) statement)->renameType == OBJECT_DATABASE)
		rename_database(((RenameStmt *) statement)->subname);
	else if (IsA(statement, CreatedbStmt))
	{
		DefElem *template = find_option(((CreatedbStmt *) statement)->options, "template");

		if (template != NULL)
			refuse_for_member(defGetString(template), "copy");
	}
	else if (IsA(statement, AlterDatabaseStmt) && find_option(((AlterDatabaseStmt *) statement)->options, "tablespace"))
		refuse_for_member(((AlterDatabaseStmt *) statement)->dbname, "move");

	(next_utility_hook ? next_utility_hook : standard_ProcessUtility)(planned, query, read_only_tree, context, params,
																	  environment, dest, completion);
}

/* Savepoints may have undone any of the transaction's commands, so go by their outcome. */
static void
settle_extension_change(void)
{
	bool exists = OidIsValid(tippy_membership_table());

	if (exists)
		stranded_database = InvalidOid;
	if (pending == NULL || pending->oid != MyDatabaseId)
		return;
	if (exists)
		phase_on_commit = TIPPY_PHASE_ACTIVE;
	else
		phase_on_commit = pending->phase == TIPPY_PHASE_RESERVED ? TIPPY_PHASE_FREE : TIPPY_PHASE_LEAVING;
}

static void
end_transaction(bool committed)
{
	TippyPhase phase = committed ? phase_on_commit : phase_on_abort;

	if (pending != NULL)
	{
		joining = pending->phase == TIPPY_PHASE_RESERVED && phase == TIPPY_PHASE_ACTIVE ? pending : NULL;
		tippy_database_set_phase(pending, phase);
	}
	if (committed && OidIsValid(stranded_database))
		tippy_mapfile_remove(stranded_database);
	if (extension_changes)
		tippy_membership_set_changing(false);
	pending = NULL;
	stranded_database = InvalidOid;
	extension_changes = false;
}

static void
transaction_event(XactEvent event)
{
	if (event == XACT_EVENT_PRE_PREPARE && pending != NULL)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot prepare a transaction that joins or leaves a cluster"),
						errhint("Commit it in one step.")));
	else if (event == XACT_EVENT_PRE_COMMIT && extension_changes)
		settle_extension_change();
	else if (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE)
		end_transaction(event == XACT_EVENT_COMMIT);
}

static bool
may_wait(const TippyDatabase *database, int64 deadline)
{
	return database->phase == TIPPY_PHASE_ACTIVE && !database->refused && !QueryCancelPending && !ProcDiePending &&
		   tippy_now_ms() < deadline;
}

/*
 * Let CREATE EXTENSION return when the node is open, so that the next statement
 * finds the cluster's tables.  This is the first moment after the commit at
 * which its locks are gone.  Interrupts are held, and nothing may raise.
 */
static void
await_joining(bool committed)
{
	TippyDatabase *database = joining;
	int64 deadline;

	if (database == NULL)
		return;
	joining = NULL;

	deadline = tippy_now_ms() + JOIN_PATIENCE_MS;
	while (!database->open && database->join_problem[0] == '\0' && may_wait(database, deadline))
		tippy_nap(POLL_MS, TIPPY_WAIT_CLUSTER);
	if (!database->open)
	{
		tippy_database_report(WARNING, database, psprintf("node \"%s\" has not joined its cluster yet", tippy_node));
		return;
	}

	/* Commits wait only for followers that have caught up, which takes a moment unless there is much to copy. */
	deadline = tippy_now_ms() + COPY_PATIENCE_MS;
	while (!tippy_placement_is_settled(tippy_records()) && may_wait(database, deadline))
		tippy_nap(POLL_MS, TIPPY_WAIT_CLUSTER);
}

void
tippy_cluster_commands_init(void)
{
	next_object_access_hook = object_access_hook;
	object_access_hook = object_accessed;
	next_utility_hook = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
	tippy_watch_events(&watch, transaction_event);
	tippy_watch_release(&watch, await_joining);
}
