/*
 * state.c
 *	  Each database's shared state, and what the workers have in common.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xlog.h"
#include "catalog/pg_extension.h"
#include "catalog/pg_replication_origin.h"
#include "miscadmin.h"
#include "replication/origin.h"
#include "replication/slot.h"
#include "storage/ipc.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/syscache.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "cluster/settings.h"
#include "common/allocator.h"
#include "common/shared.h"
#include "common/waits.h"
#include "common/worker.h"
#include "repl/handover.h"
#include "repl/state.h"

#define MAX_DATABASES 32
#define HURRY_MS 500
#define ORIGIN_PREFIX "tippy_"

/* No real lock on an extension has a subobject. */
#define LOCK_SUBOBJECT_BASE 0x7400

typedef struct LaunchArguments
{
	Oid database;
	uint32 argument;
} LaunchArguments;

static TippyReplState *states;
static LWLock *states_lock;
static TippyReplState *my_state;

static Size
area_size(void)
{
	return MAX_DATABASES * sizeof(TippyReplState);
}

static void
area_start(void *memory, LWLockPadded *locks)
{
	states = memory;
	states_lock = &locks[0].lock;
	for (int i = 0; i < MAX_DATABASES; i++)
	{
		ConditionVariableInit(&states[i].advanced);
		ConditionVariableInit(&states[i].released);
		pg_atomic_init_u32(&states[i].writers, 0);
		pg_atomic_init_u64(&states[i].lease_end, 0);
		pg_atomic_init_u64(&states[i].fences, 0);
		pg_atomic_init_u64(&states[i].inherited, 0);
		SpinLockInit(&states[i].mutex);
	}
}

static TippyReplState *
find_state(Oid database)
{
	for (int i = 0; i < MAX_DATABASES; i++)
		if (states[i].database == database)
			return &states[i];
	return NULL;
}

/*
 * This database's state, set up by the first caller since the server started.
 * Nobody knows what became of the commits before that, so they are orphans.
 */
TippyReplState *
tippy_repl_state(void)
{
	if (likely(my_state != NULL && my_state->database == MyDatabaseId))
		return my_state;

	LWLockAcquire(states_lock, LW_EXCLUSIVE);
	my_state = find_state(MyDatabaseId);
	if (my_state == NULL && (my_state = find_state(InvalidOid)) != NULL)
	{
		my_state->database = MyDatabaseId;
		memset(&my_state->birth, 0, sizeof(TippyReplState) - offsetof(TippyReplState, birth));
		my_state->orphaned = RecoveryInProgress() ? InvalidXLogRecPtr : GetFlushRecPtr(NULL);
		pg_atomic_write_u64(&my_state->lease_end, 0);
		my_state->earlier_leases_end = tippy_now_ms() + tippy_failure_timeout;
		my_state->vouched_for = false;
	}
	LWLockRelease(states_lock);

	if (my_state == NULL)
		ereport(ERROR, (errcode(ERRCODE_PROGRAM_LIMIT_EXCEEDED),
						errmsg("cannot replicate more than %d databases of one server", MAX_DATABASES)));
	return my_state;
}

NameData
tippy_repl_slot_name(Oid database)
{
	NameData name;

	snprintf(NameStr(name), NAMEDATALEN, "tippy_%u", database);
	return name;
}

/* The database is no member any more, and its workers have stopped. */
static void
forget_database(Oid database)
{
	NameData slot = tippy_repl_slot_name(database);
	TippyReplState *state;

	if (max_replication_slots > 0 && SearchNamedReplicationSlot(NameStr(slot), true) != NULL)
		ReplicationSlotDrop(NameStr(slot), true);
	tippy_log_remove_database(database);

	LWLockAcquire(states_lock, LW_EXCLUSIVE);
	state = find_state(database);
	if (state != NULL)
		state->database = InvalidOid;
	LWLockRelease(states_lock);
}

void
tippy_repl_state_init(void)
{
	static const TippySharedArea area = {"tippy replication", 1, area_size, area_start};

	tippy_shared_request(&area);
	tippy_cluster_on_leave(forget_database);
}

static bool
database_exists(Oid database)
{
	return SearchSysCacheExists1(DATABASEOID, ObjectIdGetDatum(database));
}

/* Origins belong to the server, so they outlive a dropped database.  Call in a transaction. */
void
tippy_repl_drop_stale_origins(void)
{
	Relation origins = table_open(ReplicationOriginRelationId, AccessShareLock);
	SysScanDesc scan = systable_beginscan(origins, InvalidOid, false, NULL, 0, NULL);
	List *orphans = NIL;
	HeapTuple tuple;
	ListCell *cell;

	while ((tuple = systable_getnext(scan)) != NULL)
	{
		char *name = text_to_cstring(&((Form_pg_replication_origin) GETSTRUCT(tuple))->roname);
		char *end;
		Oid database;

		if (strncmp(name, ORIGIN_PREFIX, strlen(ORIGIN_PREFIX)) != 0)
			continue;
		database = strtoul(name + strlen(ORIGIN_PREFIX), &end, 10);
		if (OidIsValid(database) && strncmp(end, "_from_", 6) == 0 && !database_exists(database))
			orphans = lappend(orphans, name);
	}
	systable_endscan(scan);
	table_close(origins, AccessShareLock);

	foreach (cell, orphans)
		replorigin_drop_by_name(lfirst(cell), true, true);
}

/* The replication origin that marks, and counts, what is applied from a source. */
char *
tippy_repl_origin_name(TippyNodeId source)
{
	return psprintf(ORIGIN_PREFIX "%u_from_%d", MyDatabaseId, source);
}

LOCKTAG
tippy_repl_lock_tag(TippyReplLock kind, Oid object)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, ExtensionRelationId, object, LOCK_SUBOBJECT_BASE + kind);
	return tag;
}

/* Read one position of this database's state. */
XLogRecPtr
tippy_repl_read(const XLogRecPtr *field)
{
	XLogRecPtr value;

	SpinLockAcquire(&my_state->mutex);
	value = *field;
	SpinLockRelease(&my_state->mutex);
	return value;
}

/* Wake the worker, if any, whose latch is in a field of this database's state. */
void
tippy_repl_wake(Latch *const *field)
{
	Latch *latch;

	SpinLockAcquire(&my_state->mutex);
	latch = *field;
	SpinLockRelease(&my_state->mutex);
	if (latch != NULL)
		SetLatch(latch);
}

/*
 * Say that somebody is about to wait for more than the synchronous followers'
 * receipt, so that for a while the sender saves up nothing.  Only speed depends on it.
 */
void
tippy_repl_hurry(void)
{
	TimestampTz now = tippy_steady_now();
	bool news;

	SpinLockAcquire(&my_state->mutex);
	news = my_state->hurried_until <= now;
	my_state->hurried_until = TimestampTzPlusMilliseconds(now, HURRY_MS);
	SpinLockRelease(&my_state->mutex);
	if (news)
		tippy_repl_wake(&my_state->sender_latch);
}

static void
withdraw_latch(int code, Datum argument)
{
	Latch **field = (Latch **) DatumGetPointer(argument);

	SpinLockAcquire(&my_state->mutex);
	if (*field == MyLatch)
		*field = NULL;
	SpinLockRelease(&my_state->mutex);
}

/*
 * Connect a worker, under settings that no ALTER DATABASE can disturb, and
 * publish its latch in the field that "latch_field", if given, picks.
 */
void
tippy_repl_worker_start(Oid database, Latch **(*latch_field)(TippyReplState *) )
{
	TippyReplState *state;

	tippy_keep_freed_memory();
	tippy_worker_connect(OidIsValid(database) ? database : ((LaunchArguments *) MyBgworkerEntry->bgw_extra)->database,
						 0);
	tippy_worker_set("lock_timeout", "0");
	tippy_worker_set("session_replication_role", "replica");
	tippy_worker_set("synchronous_commit", "off");

	state = tippy_repl_state();
	if (latch_field != NULL)
	{
		Latch **field = latch_field(state);

		before_shmem_exit(withdraw_latch, PointerGetDatum(field));
		SpinLockAcquire(&state->mutex);
		*field = MyLatch;
		SpinLockRelease(&state->mutex);
	}
}

void
tippy_repl_worker_interrupts(void)
{
	CHECK_FOR_INTERRUPTS();
	tippy_worker_reload();
}

/*
 * Start a worker for one peer, which is its main function's argument.  It
 * passes InvalidOid to tippy_repl_worker_start() to reach this database.
 * Returns NULL, with a warning, if there is no room for it.
 */
BackgroundWorkerHandle *
tippy_repl_launch(const char *type, const char *function, TippyNodeId peer, uint32 argument)
{
	LaunchArguments arguments = {MyDatabaseId, argument};
	BackgroundWorker worker = {
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = BGW_NEVER_RESTART,
		.bgw_library_name = "tippy",
		.bgw_main_arg = Int32GetDatum(peer),
		.bgw_notify_pid = MyProcPid,
	};
	BackgroundWorkerHandle *handle;

	strlcpy(worker.bgw_type, type, BGW_MAXLEN);
	strlcpy(worker.bgw_function_name, function, BGW_MAXLEN);
	snprintf(worker.bgw_name, BGW_MAXLEN, "%s for %s", type, NameStr(tippy_map()->nodes[peer].name));
	memcpy(worker.bgw_extra, &arguments, sizeof(arguments));

	if (RegisterDynamicBackgroundWorker(&worker, &handle))
		return handle;

	ereport(WARNING, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED), errmsg("could not start %s", worker.bgw_name),
					  errhint("Raise max_worker_processes to at least %d.", Max(64, 2 * max_worker_processes))));
	return NULL;
}

uint32
tippy_repl_launch_argument(void)
{
	return ((LaunchArguments *) MyBgworkerEntry->bgw_extra)->argument;
}
