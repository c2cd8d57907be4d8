/*
 * janitor.c
 *	  Remove the spaces of files and databases that are gone.
 *
 * PostgreSQL already works out when a file may go, after a commit, an abort or
 * the end of a prepared transaction, and then empties it.  So the rule is that
 * a space whose file is missing or empty holds only garbage below the
 * watermark.  That needs no catalog but pg_database, so one worker serves all
 * databases, and nothing has to be remembered across a crash.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_database.h"
#include "miscadmin.h"
#include "pgstat.h"
#include "postmaster/bgworker.h"
#include "storage/latch.h"
#include "storage/sinval.h"
#include "tcop/tcopprot.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "am/internal.h"
#include "am/janitor.h"
#include "common/waits.h"
#include "common/worker.h"

#define RESTART_SECONDS 5

PGDLLEXPORT void tippy_janitor_main(Datum arg);

void (*tippy_janitor_hook)(void);

static int sweep_interval = 10000;

/* A database's default tablespace as of now, or InvalidOid if there is no such database. */
static Oid
default_tablespace(Oid database)
{
	Relation catalog = table_open(DatabaseRelationId, AccessShareLock);
	Snapshot snapshot = RegisterSnapshot(GetLatestSnapshot());
	Oid tablespace = InvalidOid;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	ScanKeyInit(&key, Anum_pg_database_oid, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(database));
	scan = systable_beginscan(catalog, InvalidOid, false, snapshot, 1, &key);
	if ((tuple = systable_getnext(scan)) != NULL)
		tablespace = ((Form_pg_database) GETSTRUCT(tuple))->dattablespace;
	systable_endscan(scan);
	UnregisterSnapshot(snapshot);
	table_close(catalog, AccessShareLock);
	return tablespace;
}

static void
sweep_database(const TippySpace *spaces, int count)
{
	Oid database = spaces[0].database;
	Oid tablespace;
	uint64 watermark;

	if (!tippy_space_try_lock_sweep(database))
		return;
	watermark = tippy_flight_watermark();
	tablespace = default_tablespace(database);
	for (int i = 0; i < count; i++)
	{
		CHECK_FOR_INTERRUPTS();
		if (!OidIsValid(tablespace) || !tippy_space_has_pages(spaces[i], tablespace))
			tippy_store_delete_space(spaces[i], watermark);
	}
	tippy_space_unlock_sweep(database);
}

/* Make one round of all databases, inside a transaction. */
void
tippy_janitor_sweep(void)
{
	int count;
	TippySpace *spaces;
	int end;

	/* pg_upgrade has the values in place before the databases and the files. */
	if (IsBinaryUpgrade)
		return;

	spaces = tippy_store_spaces(&count);
	for (int first = 0; first < count; first = end)
	{
		for (end = first + 1; end < count && spaces[end].database == spaces[first].database;)
			end++;
		sweep_database(&spaces[first], end - first);
	}
}

static int
compare_storage(const void *a, const void *b)
{
	uint64 left = ((const TippySpace *) a)->storage;
	uint64 right = ((const TippySpace *) b)->storage;

	return (left > right) - (left < right);
}

/* Note which of the spaces any version in pg_class names, short of those that are dead to everyone. */
static void
find_in_catalog(const TippySpace *spaces, int count, bool *found)
{
	Relation catalog = table_open(RelationRelationId, AccessShareLock);
	SnapshotData not_dead;
	SysScanDesc scan;
	HeapTuple tuple;

	InitNonVacuumableSnapshot(not_dead, GlobalVisTestFor(catalog));
	scan = systable_beginscan(catalog, InvalidOid, false, &not_dead, 0, NULL);
	while ((tuple = systable_getnext(scan)) != NULL)
	{
		Form_pg_class class = (Form_pg_class) GETSTRUCT(tuple);
		RelFileLocator file = {OidIsValid(class->reltablespace) ? class->reltablespace : MyDatabaseTableSpace,
							   MyDatabaseId, class->relfilenode};
		TippySpace space = tippy_space_of_file(&file, INVALID_PROC_NUMBER);
		const TippySpace *match = bsearch(&space, spaces, count, sizeof(TippySpace), compare_storage);

		if (match != NULL)
			found[match - spaces] = true;
	}
	systable_endscan(scan);
	table_close(catalog, AccessShareLock);
}

/*
 * PostgreSQL never removes the files that a transaction had created when the
 * server crashed.  Remove their values, in the current database.  The caller's
 * snapshot keeps every version in pg_class that is alive when we start.
 */
void
tippy_janitor_sweep_uncataloged(void)
{
	int total;
	TippySpace *spaces = tippy_store_spaces(&total);
	int count = 0;
	uint64 watermark;
	bool *found;

	for (int i = 0; i < total; i++)
		if (spaces[i].database == MyDatabaseId && !tippy_space_is_temporary(spaces[i]))
			spaces[count++] = spaces[i];
	if (count == 0 || !tippy_space_try_lock_sweep(MyDatabaseId))
		return;

	watermark = tippy_flight_watermark();
	found = palloc0(count * sizeof(bool));
	find_in_catalog(spaces, count, found);
	for (int i = 0; i < count; i++)
		if (!found[i])
			tippy_store_delete_space(spaces[i], watermark);
	tippy_space_unlock_sweep(MyDatabaseId);
}

static void
call_hook(void)
{
	if (tippy_janitor_hook == NULL)
		return;
	StartTransactionCommand();
	tippy_janitor_hook();
	CommitTransactionCommand();
}

void
tippy_janitor_main(Datum arg)
{
	TimestampTz last_round = GetCurrentTimestamp();

	tippy_worker_connect(InvalidOid, 0);
	call_hook();

	for (;;)
	{
		/* The wall clock may be set back. */
		long remaining = sweep_interval - (long) (llabs(GetCurrentTimestamp() - last_round) / 1000);

		if (remaining <= 0)
		{
			call_hook();
			StartTransactionCommand();
			tippy_janitor_sweep();
			CommitTransactionCommand();
			last_round = GetCurrentTimestamp();
			continue;
		}

		(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, remaining,
						 tippy_wait_event(TIPPY_WAIT_IDLE));
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
		ProcessCatchupInterrupt();
		tippy_worker_reload();
	}
}

void
tippy_janitor_init(void)
{
	BackgroundWorker worker = {
		.bgw_name = "tippy janitor",
		.bgw_type = "tippy janitor",
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = RESTART_SECONDS,
		.bgw_library_name = "tippy",
		.bgw_function_name = "tippy_janitor_main",
	};

	DefineCustomIntVariable("tippy.sweep_interval", "Time between searches for the rows of dropped tables.", NULL,
							&sweep_interval, 10000, 10, INT_MAX, PGC_SIGHUP, GUC_UNIT_MS, NULL, NULL, NULL);
	RegisterBackgroundWorker(&worker);
}
