/*
 * history.c
 *	  Keep a list of recent commits, and the row versions that they replaced.
 *
 * The list reaches back to the oldest reader on any node, which is normally a
 * fraction of a second, and grows while a long one runs.  It does not survive a
 * restart.  One process, the keeper, holds an xmin below all of its commits, so
 * that a reader can lower its own to see the rows as they were before them.
 */
#include "postgres.h"

#include "access/transam.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/ipc.h"
#include "storage/procarray.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "cluster/database.h"
#include "common/shared.h"
#include "common/waits.h"
#include "route/history/history.h"

/* The ring starts within the server's own shared memory, and grows outside it up to 192 MB. */
#define AREA_SIZE (512 * 1024)
#define LEAST_CAPACITY 256
#define MOST_CAPACITY (4 * 1024 * 1024)

#define NOTICE_INTERVAL_MS 50

static TippyHistory *histories;
static LWLockPadded *history_locks;
static void *area_place;

static dsa_area *area;
static TippyHistory *history;

static Size
histories_size(void)
{
	return MAXALIGN(TIPPY_MAX_DATABASES * sizeof(TippyHistory)) + AREA_SIZE;
}

static void
start_histories(void *memory, LWLockPadded *locks)
{
	dsa_area *created;

	histories = memory;
	history_locks = locks;
	for (int i = 0; i < TIPPY_MAX_DATABASES; i++)
		ConditionVariableInit(&histories[i].ends);

	area_place = (char *) memory + histories_size() - AREA_SIZE;
	created = dsa_create_in_place(area_place, AREA_SIZE, locks[0].lock.tranche, NULL);
	dsa_pin(created);
	dsa_detach(created);
}

void
tippy_history_init(void)
{
	static const TippySharedArea request = {"tippy history", TIPPY_MAX_DATABASES, histories_size, start_histories};

	tippy_shared_request(&request);
}

dsa_area *
tippy_history_area(void)
{
	if (area == NULL)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		area = dsa_attach_in_place(area_place, NULL);
		dsa_pin_mapping(area);
		on_shmem_exit(dsa_on_shmem_exit_release_in_place, PointerGetDatum(area_place));
		MemoryContextSwitchTo(caller);
	}
	return area;
}

TippyCommit *
tippy_history_commit(int64 number)
{
	return (TippyCommit *) dsa_get_address(area, history->ring) + (number & (history->capacity - 1));
}

TippyPart *
tippy_history_part(const TippyCommit *commit)
{
	return dsa_get_address(area, commit->part);
}

static void
forget_first(void)
{
	TippyCommit *commit = tippy_history_commit(history->first++);

	history->forgotten = Max(history->forgotten, commit->ended);
	history->first_open = Max(history->first_open, history->first);
	if (DsaPointerIsValid(commit->part))
		dsa_free(area, commit->part);
}

static void
forget_until(TippyMoment floor)
{
	while (history->first < history->next && tippy_history_commit(history->first)->ended != 0 &&
		   tippy_history_commit(history->first)->ended < floor)
		forget_first();
}

bool
tippy_history_is_kept(void)
{
	return OidIsValid(MyDatabaseId) && tippy_database_find(MyDatabaseId) != NULL;
}

/* Each member database uses the history at the index of its entry, after whichever had that before. */
TippyHistory *
tippy_history_lock(LWLockMode mode)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	(void) tippy_history_area();
	if (database != NULL)
		history = &histories[database - tippy_cluster_shared->databases];
	else if (history == NULL || history->database != MyDatabaseId)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("this database is not a member of a cluster")));

	LWLockAcquire(&history_locks[history - histories].lock, history->database == MyDatabaseId ? mode : LW_EXCLUSIVE);
	if (history->database != MyDatabaseId)
	{
		while (history->first < history->next)
			forget_first();
		history->database = MyDatabaseId;
		history->marks = (TippyMarks){0};
		history->tenure = 0;
		history->recovered = false;
	}
	return history;
}

void
tippy_history_unlock(void)
{
	LWLockRelease(&history_locks[history - histories].lock);
}

int64
tippy_history_since(TippyMoment moment)
{
	int64 low = history->first;
	int64 high = history->next;

	while (low < high)
	{
		int64 middle = low + (high - low) / 2;

		if (tippy_history_commit(middle)->entered <= moment)
			low = middle + 1;
		else
			high = middle;
	}
	return low == history->first ? low : Max(tippy_history_commit(low - 1)->first_open, history->first);
}

static bool
resize(int64 capacity)
{
	dsa_pointer ring = dsa_allocate_extended(area, capacity * sizeof(TippyCommit), DSA_ALLOC_NO_OOM);
	TippyCommit *commits = dsa_get_address(area, ring);

	if (commits == NULL)
		return false;
	for (int64 number = history->first; number < history->next; number++)
		commits[number & (capacity - 1)] = *tippy_history_commit(number);
	if (DsaPointerIsValid(history->ring))
		dsa_free(area, history->ring);
	history->ring = ring;
	history->capacity = capacity;
	return true;
}

/* Old readers must not stop commits, so at the limit they lose what they need. */
static void
make_room(void)
{
	if (history->keeper == NULL)
		forget_until(TIPPY_NEVER);
	if (history->next - history->first < history->capacity ||
		(history->capacity < MOST_CAPACITY && resize(Max(2 * history->capacity, LEAST_CAPACITY))))
		return;
	if (history->capacity == 0)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("out of shared memory for tippy's commit history")));

	/* A part that is still prepared goes on at the end of the ring. */
	while (history->next - history->first == history->capacity)
	{
		TippyCommit *oldest = tippy_history_commit(history->first);

		if (oldest->ended != 0)
			forget_first();
		else
		{
			oldest->entered = tippy_moment_next();
			oldest->next_xid = ReadNextTransactionId();
			history->first++;
			history->next++;
			oldest->first_open = history->first_open = history->first;
		}
	}
}

static int
width_of(const TippyMarks *marks)
{
	int width = TIPPY_LANES;

	while (width > 0 && marks->lanes[width - 1] == 0)
		width--;
	return width;
}

TippyCommit *
tippy_history_enter(TransactionId xid, const TippyMarks *past)
{
	TippyCommit commit = {.xid = xid};

	make_room();
	if (past != NULL)
	{
		int width = width_of(past);
		TippyPart *part;

		commit.part = dsa_allocate0(area, offsetof(TippyPart, past) + width * sizeof(TippyMoment));
		part = tippy_history_part(&commit);
		part->width = width;
		memcpy(part->past, past->lanes, width * sizeof(TippyMoment));
		tippy_marks_merge(&history->marks, past->lanes, width);
	}

	while (history->first_open < history->next && tippy_history_commit(history->first_open)->ended != 0)
		history->first_open++;
	commit.first_open = history->first_open;
	commit.next_xid = ReadNextTransactionId();
	commit.entered = commit.looked = tippy_moment_next();
	*tippy_history_commit(history->next) = commit;
	return tippy_history_commit(history->next++);
}

TippyCommit *
tippy_history_find_open(TippyCommitId id)
{
	for (int64 number = history->next - 1; number >= history->first_open; number--)
	{
		TippyCommit *commit = tippy_history_commit(number);

		if (commit->ended == 0 && DsaPointerIsValid(commit->part) && tippy_history_part(commit)->id == id)
			return commit;
	}
	return NULL;
}

void
tippy_history_follow_tenure(void)
{
	const TippyMap *map = tippy_map();
	uint64 tenure = map->self != TIPPY_NO_NODE ? map->nodes[map->self].tenure : 0;

	if (history != NULL && history->tenure >= tenure)
		return;
	(void) tippy_history_lock(LW_EXCLUSIVE);
	if (history->tenure < tenure)
		history->broken = tippy_moment_next();
	history->tenure = Max(history->tenure, tenure);
	tippy_history_unlock();
}

void
tippy_history_notice_ends(void)
{
	(void) tippy_history_lock(LW_EXCLUSIVE);
	for (int64 number = history->first_open; number < history->next; number++)
	{
		TippyCommit *commit = tippy_history_commit(number);

		if (commit->ended == 0 && !TransactionIdIsInProgress(commit->xid))
			commit->ended = tippy_moment_next();
		if (commit->ended != 0 && number == history->first_open)
			history->first_open++;
	}
	tippy_history_unlock();
}

/* The first call returns at once, so that the caller looks again with no end missed. */
void
tippy_history_await_end(void)
{
	if (ConditionVariableTimedSleep(&history->ends, NOTICE_INTERVAL_MS, tippy_wait_event(TIPPY_WAIT_COMMIT_OUTCOME)))
		tippy_history_notice_ends();
}

/* Outside a transaction, as a WAL sender does for its standby. */
static void
set_own_xmin(TransactionId xmin)
{
	LWLockAcquire(ProcArrayLock, LW_SHARED);
	MyProc->xmin = TransactionXmin = RecentXmin = xmin;
	LWLockRelease(ProcArrayLock);
}

static void
stop_keeping(int code, Datum argument)
{
	LWLockReleaseAll();
	(void) tippy_history_lock(LW_EXCLUSIVE);
	history->keeper = NULL;
	tippy_history_unlock();
}

/* What ended before the xmin was in place may have been pruned already. */
void
tippy_history_keep(void)
{
	set_own_xmin(GetOldestActiveTransactionId());
	tippy_history_notice_ends();

	(void) tippy_history_lock(LW_EXCLUSIVE);
	for (int64 number = history->first; number < history->next; number++)
		history->forgotten = Max(history->forgotten, tippy_history_commit(number)->ended);
	history->keeper = MyProc;
	tippy_history_unlock();
	before_shmem_exit(stop_keeping, 0);
}

void
tippy_history_trim(TippyMoment floor)
{
	TransactionId xmin = GetOldestActiveTransactionId();
	int64 first;

	(void) tippy_history_lock(LW_EXCLUSIVE);
	first = history->first;
	forget_until(floor);
	if (history->first > first || history->next - first < LEAST_CAPACITY)
	{
		for (int64 number = history->first; number < history->next; number++)
			xmin = TransactionIdOlder(xmin, tippy_history_commit(number)->xid);
		if (TransactionIdFollows(xmin, MyProc->xmin))
			set_own_xmin(xmin);
	}
	if (history->capacity > LEAST_CAPACITY && history->next - history->first < history->capacity / 8)
		(void) resize(history->capacity / 2);
	tippy_history_unlock();
}

void
tippy_marks_merge(TippyMarks *into, const TippyMoment *lanes, int width)
{
	for (int lane = 0; lane < width; lane++)
		into->lanes[lane] = Max(into->lanes[lane], lanes[lane]);
}

/* An int16 count, and an int64 for each of that many lanes. */
void
tippy_marks_put(StringInfo out, const TippyMarks *marks)
{
	int width = width_of(marks);

	pq_sendint16(out, width);
	for (int lane = 0; lane < width; lane++)
		pq_sendint64(out, marks->lanes[lane]);
}

bool
tippy_marks_get(StringInfo in, TippyMarks *marks)
{
	int width = (int) pq_getmsgint(in, 2);
	bool rose = false;

	if (width > TIPPY_LANES)
		ereport(ERROR, (errcode(ERRCODE_PROTOCOL_VIOLATION), errmsg("another node sent marks for %d lanes", width)));
	for (int lane = 0; lane < width; lane++)
	{
		TippyMoment mark = pq_getmsgint64(in);

		rose |= mark > marks->lanes[lane];
		marks->lanes[lane] = Max(marks->lanes[lane], mark);
	}
	return rose;
}
