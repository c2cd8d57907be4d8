/*
 * database.c
 *	  The table of member databases in shared memory.
 */
#include "postgres.h"

#include "commands/dbcommands.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"

#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "cluster/settings.h"
#include "cluster/spans.h"
#include "common/identity.h"
#include "common/shared.h"
#include "common/waits.h"

#define LEAVE_TIMEOUT_MS 30000

TippyClusterShared *tippy_cluster_shared;
LWLock *tippy_cluster_lock;

static Size
area_size(void)
{
	return sizeof(TippyClusterShared);
}

static void
area_start(void *memory, LWLockPadded *locks)
{
	tippy_cluster_shared = memory;
	tippy_cluster_lock = &locks[0].lock;
	foreach_database (database)
	{
		pg_atomic_init_u64(&database->silent, 0);
		pg_atomic_init_u64(&database->lease_end, 0);
		pg_atomic_init_u64(&database->resigned_epoch, 0);
		pg_atomic_init_u64(&database->generation, 1);
		ConditionVariableInit(&database->changed);
	}
}

void
tippy_database_init(void)
{
	static const TippySharedArea area = {"tippy cluster", 1, area_size, area_start};

	if (tippy_has_etcd())
		tippy_shared_request(&area);
}

TippyDatabase *
tippy_database_find(Oid oid)
{
	if (tippy_cluster_shared == NULL)
		return NULL;
	foreach_database (database)
		if (database->oid == oid && (database->phase == TIPPY_PHASE_ACTIVE || database->phase == TIPPY_PHASE_PAUSED))
			return database;
	return NULL;
}

int
tippy_database_count(void)
{
	int count = 0;

	foreach_database (database)
		if (database->phase != TIPPY_PHASE_FREE && database->phase != TIPPY_PHASE_LEAVING)
			count++;
	return count;
}

static void
reset_entry(TippyDatabase *database, const char *name, TippyPhase phase)
{
	database->oid = MyDatabaseId;
	namestrcpy(&database->name, name);
	database->loaded = database->refused = database->open = false;
	pg_atomic_write_u64(&database->silent, 0);
	pg_atomic_write_u64(&database->lease_end, 0);
	pg_atomic_write_u64(&database->resigned_epoch, 0);
	for (TippyNodeId id = 0; id < TIPPY_MAX_NODES; id++)
		database->distances[id] = TIPPY_NO_DISTANCE;
	memset(database->workers, 0, sizeof(database->workers));
	database->problem.code = 0;
	database->join_problem[0] = '\0';
	database->report = (TippyCopyReport){0};
	pg_atomic_fetch_add_u64(&database->generation, 1);
	pg_write_barrier();
	database->phase = phase;
}

/* Returns the entry, or else NULL and perhaps an entry to wait for. */
static TippyDatabase *
try_claim(const char *name, TippyPhase phase, TippyDatabase **leaving)
{
	TippyDatabase *free = NULL;

	*leaving = NULL;
	foreach_database (database)
	{
		if (database->phase == TIPPY_PHASE_FREE)
			free = free != NULL ? free : database;
		else if (database->phase == TIPPY_PHASE_LEAVING)
		{
			*leaving = database;
			if (database->oid == MyDatabaseId || strcmp(NameStr(database->name), name) == 0)
				return NULL;
		}
		else if (database->oid == MyDatabaseId)
			return database;
	}
	if (free != NULL)
		reset_entry(free, name, phase);
	return free;
}

TippyDatabase *
tippy_database_claim(TippyPhase phase)
{
	const char *name = get_database_name(MyDatabaseId);
	int64 deadline = tippy_now_ms() + LEAVE_TIMEOUT_MS;
	TippyDatabase *database;
	TippyDatabase *leaving;

	do
	{
		LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
		database = try_claim(name, phase, &leaving);
		LWLockRelease(tippy_cluster_lock);
	} while (database == NULL && leaving != NULL && tippy_database_wait(leaving, deadline));
	ConditionVariableCancelSleep();

	if (database == NULL && leaving != NULL)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_IN_USE),
						errmsg("database \"%s\" has not finished leaving its cluster", NameStr(leaving->name)),
						errhint("Try again; the server's log says what delays it.")));
	if (database == NULL)
		ereport(ERROR,
				(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
				 errmsg("a server can have at most %d databases that are members of clusters", TIPPY_MAX_DATABASES),
				 errhint("Drop the extension tippy in a database that does not need it.")));
	tippy_wake_launcher();
	return database;
}

void
tippy_wake_launcher(void)
{
	Latch *latch = tippy_cluster_shared->launcher;

	if (latch != NULL)
		SetLatch(latch);
}

/* A latch outlives its process, and a needless wake-up does no harm. */
void
tippy_database_wake(TippyDatabase *database, int worker)
{
	Latch *latch = database->workers[worker].latch;

	if (latch != NULL)
		SetLatch(latch);
}

void
tippy_database_set_phase(TippyDatabase *database, TippyPhase phase)
{
	LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
	database->phase = phase;
	LWLockRelease(tippy_cluster_lock);
	ConditionVariableBroadcast(&database->changed);
	tippy_wake_launcher();
}

bool
tippy_database_wait(TippyDatabase *database, int64 deadline)
{
	int64 remaining = deadline - tippy_now_ms();

	if (remaining <= 0)
		return false;
	ConditionVariableTimedSleep(&database->changed, remaining, tippy_wait_event(TIPPY_WAIT_CLUSTER));
	return true;
}

void
tippy_database_publish(TippyDatabase *database, const TippyRecords *records)
{
	bool was_serving;
	bool changed;

	LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
	was_serving = database->loaded && !database->refused;

	if (database->loaded)
		tippy_spans_before_change(&database->records, records);

	/* Keys that are not ours move etcd's revision too. */
	database->records.map.revision = records->map.revision;
	changed = !was_serving || memcmp((char *) &database->records, (const char *) records, sizeof(*records)) != 0;
	memcpy(&database->records, records, sizeof(*records));
	pg_atomic_fetch_add_u64(&database->generation, 1);

	database->problem.code = 0;
	database->loaded = true;
	database->refused = false;
	database->open = records->map.nodes[records->map.self].state != TIPPY_NODE_JOINING;
	LWLockRelease(tippy_cluster_lock);

	ConditionVariableBroadcast(&database->changed);
	if (!was_serving)
		tippy_wake_launcher();
	if (changed)
		for (int worker = TIPPY_PROBER; worker < TIPPY_MAX_WORKERS; worker++)
			tippy_database_wake(database, worker);
}

static void
copy_message(char *target, const char *text, int size)
{
	text = text != NULL ? text : "";
	strlcpy(target, text, pg_mbcliplen(text, (int) strlen(text), size - 1) + 1);
}

bool
tippy_database_set_problem(TippyDatabase *database, const ErrorData *error, bool refused)
{
	TippyProblem problem = {.code = error->sqlerrcode};
	bool news;

	copy_message(problem.message, error->message, sizeof(problem.message));
	copy_message(problem.detail, error->detail, sizeof(problem.detail));
	copy_message(problem.hint, error->hint, sizeof(problem.hint));

	LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);

	/* Losing touch with etcd does not lift a refusal. */
	news = refused || !database->refused;
	if (news)
	{
		news = database->problem.code == 0 || strcmp(database->problem.message, problem.message) != 0;
		database->problem = problem;
		database->refused = refused;
		database->open = database->open && !refused;
	}

	/* Who leads is known only while etcd says so. */
	database->records.map.leader = TIPPY_NO_NODE;
	pg_atomic_fetch_add_u64(&database->generation, 1);
	LWLockRelease(tippy_cluster_lock);

	ConditionVariableBroadcast(&database->changed);
	if (news && refused)
		tippy_wake_launcher();
	return news;
}

void
tippy_cluster_set_join_problem(const char *why)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	if (database == NULL)
		return;
	LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
	copy_message(database->join_problem, why, sizeof(database->join_problem));
	LWLockRelease(tippy_cluster_lock);
}

void
tippy_database_report(int elevel, TippyDatabase *database, const char *message)
{
	TippyProblem problem;
	char *join_problem;
	bool refused;

	LWLockAcquire(tippy_cluster_lock, LW_SHARED);
	problem = database->problem;
	refused = database->refused;
	join_problem = pstrdup(database->open ? "" : database->join_problem);
	LWLockRelease(tippy_cluster_lock);

	if (problem.code != 0)
		ereport(elevel, (errcode(problem.code),
						 refused ? errmsg_internal("%s", problem.message) : errmsg("%s: %s", message, problem.message),
						 problem.detail[0] != '\0' ? errdetail_internal("%s", problem.detail) : 0,
						 problem.hint[0] != '\0' ? errhint("%s", problem.hint) : 0));
	else
		ereport(elevel, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg_internal("%s", message),
						 join_problem[0] != '\0' ? errdetail_internal("%s", join_problem) : 0,
						 errhint("See tippy.nodes and the log of node \"%s\".", tippy_node)));
}
