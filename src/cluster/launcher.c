/*
 * launcher.c
 *	  Keep each member database's workers running, and clean up after one that left.
 *
 * Every worker enters through tippy_member_worker_main(), which takes the
 * worker's place in the database's entry or exits.  So no worker ever runs
 * twice, and a launcher that was restarted finds all it needs in shared memory.
 */
#include "postgres.h"

#include <signal.h>

#include "access/heapam.h"
#include "access/htup_details.h"
#include "access/tableam.h"
#include "access/xact.h"
#include "catalog/pg_database.h"
#include "fmgr.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/ipc.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "cluster/commands.h"
#include "cluster/join.h"
#include "cluster/launcher.h"
#include "cluster/mapfile.h"
#include "cluster/monotonic.h"
#include "cluster/settings.h"
#include "cluster/spans.h"
#include "common/waits.h"
#include "common/worker.h"

#define RESTART_DELAY_MS 1000
#define IDLE_MS 60000
#define MAX_LEAVE_CALLBACKS 4

PGDLLEXPORT void tippy_launcher_main(Datum argument);
PGDLLEXPORT void tippy_scout_main(Datum argument);
PGDLLEXPORT void tippy_member_worker_main(Datum argument);

typedef struct WorkerKind
{
	const char *type;
	const char *function;
	bool until_open;
} WorkerKind;

TippyDatabase *tippy_my_database;

static WorkerKind kinds[TIPPY_MAX_WORKERS] = {
	[TIPPY_AGENT] = {"tippy agent", "tippy_agent_main"},
	[TIPPY_PROBER] = {"tippy prober", "tippy_prober_main"},
};
static int nkinds = TIPPY_PROBER + 1;

static void (*leave_callbacks[MAX_LEAVE_CALLBACKS])(Oid database);
static int nleave_callbacks;

void
tippy_cluster_register_worker(const char *type, const char *function)
{
	if (nkinds == TIPPY_MAX_WORKERS)
		elog(ERROR, "too many kinds of workers");
	kinds[nkinds++] = (WorkerKind){type, function};
}

void
tippy_cluster_register_join_worker(const char *type, const char *function)
{
	tippy_cluster_register_worker(type, function);
	kinds[nkinds - 1].until_open = true;
}

void
tippy_cluster_on_leave(void (*callback)(Oid database))
{
	if (nleave_callbacks == MAX_LEAVE_CALLBACKS)
		elog(ERROR, "too many callbacks for leaving");
	leave_callbacks[nleave_callbacks++] = callback;
}

int
tippy_launcher_workers_per_database(void)
{
	int count = 0;

	for (int kind = 0; kind < nkinds; kind++)
		count += !kinds[kind].until_open;
	return count;
}

static BackgroundWorker
describe_worker(const char *type, const char *function, Oid database)
{
	BackgroundWorker worker = {
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = BGW_NEVER_RESTART,
		.bgw_main_arg = ObjectIdGetDatum(database),
	};

	strlcpy(worker.bgw_library_name, "tippy", sizeof(worker.bgw_library_name));
	strlcpy(worker.bgw_function_name, function, BGW_MAXLEN);
	strlcpy(worker.bgw_type, type, BGW_MAXLEN);
	snprintf(worker.bgw_name, BGW_MAXLEN, OidIsValid(database) ? "%s for database %u" : "%s", type, database);
	return worker;
}

void
tippy_cluster_init(void)
{
	tippy_settings_init();
	tippy_database_init();
	tippy_spans_init();
	tippy_membership_init();
	tippy_cluster_commands_init();

	if (tippy_has_etcd())
	{
		BackgroundWorker launcher = describe_worker("tippy launcher", "tippy_launcher_main", InvalidOid);

		launcher.bgw_restart_time = RESTART_DELAY_MS / 1000;
		RegisterBackgroundWorker(&launcher);
	}
}

/* Call with the lock held. */
static bool
is_wanted(const TippyDatabase *database, int kind)
{
	if (kinds[kind].until_open && database->open)
		return false;
	return database->phase == TIPPY_PHASE_ACTIVE && (kind == TIPPY_AGENT || (database->loaded && !database->refused));
}

static void
give_up_place(int code, Datum kind)
{
	TippyWorker *worker = &tippy_my_database->workers[DatumGetInt32(kind)];

	LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
	worker->pid = 0;
	worker->latch = NULL;
	worker->not_before = is_wanted(tippy_my_database, DatumGetInt32(kind)) ? tippy_now_ms() + RESTART_DELAY_MS : 0;
	LWLockRelease(tippy_cluster_lock);
	ConditionVariableBroadcast(&tippy_my_database->changed);
	tippy_wake_launcher();
}

void
tippy_member_worker_main(Datum argument)
{
	int kind = (unsigned char) MyBgworkerEntry->bgw_extra[0];
	TippyDatabase *database;
	bgworker_main_type function;

	LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
	database = tippy_database_find(DatumGetObjectId(argument));
	if (database != NULL && is_wanted(database, kind) && database->workers[kind].pid == 0)
	{
		database->workers[kind].pid = MyProcPid;
		database->workers[kind].latch = MyLatch;
		tippy_my_database = database;
	}
	LWLockRelease(tippy_cluster_lock);
	if (tippy_my_database == NULL)
		return;

	/* This runs after the worker's transaction has ended and its replication slot is released. */
	on_shmem_exit(give_up_place, Int32GetDatum(kind));
	function = (bgworker_main_type) load_external_function("tippy", kinds[kind].function, true, NULL);
	function(argument);
}

/* Give a database its entry if it is a member, or was one and the server stopped before the cleaning up. */
void
tippy_scout_main(Datum argument)
{
	tippy_worker_connect(DatumGetObjectId(argument), 0);

	StartTransactionCommand();
	if (tippy_membership_entry() == NULL && tippy_mapfile_exists(MyDatabaseId))
		tippy_database_claim(TIPPY_PHASE_LEAVING);
	CommitTransactionCommand();
}

static bool
start_worker(BackgroundWorker *worker, BackgroundWorkerHandle **handle)
{
	static int64 next_complaint;

	if (RegisterDynamicBackgroundWorker(worker, handle))
		return true;
	if (tippy_now_ms() >= next_complaint)
	{
		next_complaint = tippy_now_ms() + IDLE_MS;
		ereport(WARNING, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
						  errmsg("could not start \"%s\": all background worker slots are taken", worker->bgw_name),
						  errhint("Increase max_worker_processes and restart the server.")));
	}
	return false;
}

/* The databases that may be members, those that are known to have been first. */
static List *
list_databases(void)
{
	MemoryContext caller = CurrentMemoryContext;
	List *databases = NIL;
	Relation catalog;
	TableScanDesc scan;
	HeapTuple tuple;

	StartTransactionCommand();
	(void) GetTransactionSnapshot();
	catalog = table_open(DatabaseRelationId, AccessShareLock);
	scan = table_beginscan_catalog(catalog, 0, NULL);
	while ((tuple = heap_getnext(scan, ForwardScanDirection)) != NULL)
	{
		Form_pg_database form = (Form_pg_database) GETSTRUCT(tuple);
		MemoryContext transaction = MemoryContextSwitchTo(caller);

		if (tippy_mapfile_exists(form->oid))
			databases = lcons_oid(form->oid, databases);
		else if (form->datallowconn && !form->datistemplate)
			databases = lappend_oid(databases, form->oid);
		MemoryContextSwitchTo(transaction);
	}
	table_endscan(scan);
	table_close(catalog, AccessShareLock);
	CommitTransactionCommand();
	MemoryContextSwitchTo(caller);
	return databases;
}

/* Visit the databases one at a time, without waiting.  Returns those that are left. */
static List *
scout(List *databases)
{
	static BackgroundWorkerHandle *handle;
	BackgroundWorker worker;
	pid_t pid;

	if (handle != NULL)
	{
		if (GetBackgroundWorkerPid(handle, &pid) != BGWH_STOPPED)
			return databases;
		pfree(handle);
		handle = NULL;
		databases = list_delete_first(databases);
	}

	if (databases == NIL)
		tippy_cluster_shared->scouted = true;
	else
	{
		worker = describe_worker("tippy scout", "tippy_scout_main", linitial_oid(databases));
		worker.bgw_notify_pid = MyProcPid;
		start_worker(&worker, &handle);
	}
	return databases;
}

/* Start and stop a database's workers.  Returns how many run, and brings the time of the next look forward. */
static int
tend_workers(TippyDatabase *database, int64 *next_look)
{
	int running = 0;

	for (int kind = 0; kind < nkinds; kind++)
	{
		TippyWorker *worker = &database->workers[kind];
		int64 now = tippy_now_ms();
		bool start = false;

		LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
		if (worker->pid != 0)
		{
			running++;
			/* One whose job is done returns by itself. */
			if (!is_wanted(database, kind) && (database->phase != TIPPY_PHASE_ACTIVE || database->refused))
				kill(worker->pid, SIGTERM);
		}
		else if (is_wanted(database, kind))
		{
			start = now >= worker->not_before;
			if (start)
				worker->not_before = now + RESTART_DELAY_MS;
			*next_look = Min(*next_look, worker->not_before);
		}
		LWLockRelease(tippy_cluster_lock);

		if (start)
		{
			BackgroundWorker description = describe_worker(kinds[kind].type, "tippy_member_worker_main", database->oid);

			description.bgw_extra[0] = (char) kind;
			start_worker(&description, NULL);
		}
	}
	return running;
}

/* Nothing here may keep the entry from being freed, so errors are only logged. */
static void
attempt(void (*step)(TippyDatabase *database, int index), TippyDatabase *database, int index)
{
	MemoryContext caller = CurrentMemoryContext;

	PG_TRY();
	{
		step(database, index);
	}
	PG_CATCH();
	{
		HOLD_INTERRUPTS();
		EmitErrorReport();
		AbortOutOfAnyTransaction();
		LWLockReleaseAll();
		FlushErrorState();
		RESUME_INTERRUPTS();
		ereport(LOG, (errmsg("database \"%s\" has left its cluster without cleaning up", NameStr(database->name))));
	}
	PG_END_TRY();
	MemoryContextSwitchTo(caller);
}

static void
run_leave_callback(TippyDatabase *database, int index)
{
	leave_callbacks[index](database->oid);
}

static void
tell_etcd(TippyDatabase *database, int index)
{
	if (database->loaded)
		tippy_join_leave(database->records.prefix, database->records.members[database->records.map.self].token);
}

static void
finish_leaving(TippyDatabase *database)
{
	MemoryContext scratch = AllocSetContextCreate(CurrentMemoryContext, "tippy leaving", ALLOCSET_DEFAULT_SIZES);
	MemoryContext caller = MemoryContextSwitchTo(scratch);

	for (int i = 0; i < nleave_callbacks; i++)
		attempt(run_leave_callback, database, i);
	tippy_mapfile_remove(database->oid);
	attempt(tell_etcd, database, 0);
	tippy_database_set_phase(database, TIPPY_PHASE_FREE);

	MemoryContextSwitchTo(caller);
	MemoryContextDelete(scratch);
}

void
tippy_launcher_main(Datum argument)
{
	List *unvisited;

	tippy_worker_connect(InvalidOid, 0);

	tippy_cluster_shared->launcher = MyLatch;
	MemoryContextSwitchTo(TopMemoryContext);
	tippy_server_id_make();
	unvisited = list_databases();

	for (;;)
	{
		int64 next_look = tippy_now_ms() + (unvisited != NIL ? RESTART_DELAY_MS : IDLE_MS);

		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
		tippy_worker_reload();

		foreach_database (database)
		{
			/* No worker starts in this phase, so none will once the count is zero. */
			bool leaving = database->phase == TIPPY_PHASE_LEAVING;

			if (tend_workers(database, &next_look) == 0 && leaving)
				finish_leaving(database);
		}
		unvisited = scout(unvisited);

		(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, tippy_ms_until(next_look),
						 tippy_wait_event(TIPPY_WAIT_IDLE));
	}
}
