/*
 * shared.c
 *	  Start, wake and stop the workers of the databases that have views.
 *
 * An empty file in MARKS, named for its OID, says that a database may have views.
 * By that the janitor starts the workers after a restart, and a server without
 * views needs no process for them.  Any write to a view's table, or wait for a
 * view, does the same, so a lost file does no lasting harm.
 */
#include "postgres.h"

#include <fcntl.h>
#include <signal.h>
#include <sys/stat.h>
#include <unistd.h>

#include "access/xlog.h"
#include "catalog/pg_am.h"
#include "common/file_perm.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "storage/lmgr.h"
#include "utils/syscache.h"

#include "am/janitor.h"
#include "cluster/monotonic.h"
#include "common/shared.h"
#include "view/shared.h"

#define MARKS "tippy_views"
#define MAX_SLOTS 32
#define RESTART_SECONDS 1
#define HEAD_START_US 1500

LWLock *tippy_views_lock;

static TippyViewSlot *slots;
static TippyViewSlot *own_slot; /* in the worker */

static Size
area_size(void)
{
	return MAX_SLOTS * sizeof(TippyViewSlot);
}

static void
area_start(void *memory, LWLockPadded *locks)
{
	slots = memory;
	tippy_views_lock = &locks->lock;
	for (TippyViewSlot *slot = slots; slot < slots + MAX_SLOTS; slot++)
	{
		pg_atomic_init_u64(&slot->barrier, 0);
		pg_atomic_init_u64(&slot->wakes, 0);
		pg_atomic_init_u32(&slot->trim_wanted, 0);
		ConditionVariableInit(&slot->woken);
		ConditionVariableInit(&slot->reported);
	}
}

TippyViewSlot *
tippy_views_slot(Oid database)
{
	for (TippyViewSlot *slot = slots; slot < slots + MAX_SLOTS; slot++)
		if (slot->database == database)
			return slot;
	return NULL;
}

static const char *
mark_path(Oid database)
{
	static char path[sizeof(MARKS) + 12];

	snprintf(path, sizeof(path), MARKS "/%u", database);
	return path;
}

/* Call with the lock held. */
static bool
launch(TippyViewSlot *slot)
{
	BackgroundWorker worker = {
		.bgw_type = "tippy view worker",
		.bgw_flags = BGWORKER_SHMEM_ACCESS | BGWORKER_BACKEND_DATABASE_CONNECTION,
		.bgw_start_time = BgWorkerStart_RecoveryFinished,
		.bgw_restart_time = RESTART_SECONDS,
		.bgw_library_name = "tippy",
		.bgw_function_name = "tippy_view_worker_main",
		.bgw_main_arg = ObjectIdGetDatum(slot->database),
	};
	int file;

	(void) MakePGDirectory(MARKS);
	if ((file = open(mark_path(slot->database), O_WRONLY | O_CREAT, pg_file_create_mode)) >= 0)
		close(file);

	snprintf(worker.bgw_name, BGW_MAXLEN, "tippy view worker for database %u", slot->database);
	if (!RegisterDynamicBackgroundWorker(&worker, NULL))
		return false;
	slot->next_launch = tippy_now_ms() + 2000 * (int64) RESTART_SECONDS;
	return true;
}

/* Call with the lock held. */
static TippyViewSlot *
claim_slot(Oid database)
{
	TippyViewSlot *slot = tippy_views_slot(database);

	if (slot == NULL && (slot = tippy_views_slot(InvalidOid)) != NULL)
	{
		slot->database = database;
		slot->next_launch = 0;
	}
	return slot;
}

static bool
start_worker(Oid database)
{
	TippyViewSlot *slot;
	bool coming;

	if (RecoveryInProgress() || IsBinaryUpgrade || !IsUnderPostmaster)
		return false;
	LWLockAcquire(tippy_views_lock, LW_EXCLUSIVE);
	slot = claim_slot(database);
	coming = slot != NULL && (slot->worker != 0 || tippy_now_ms() < slot->next_launch || launch(slot));
	LWLockRelease(tippy_views_lock);
	return coming;
}

bool
tippy_views_wake(bool needed)
{
	TippyViewSlot *slot = tippy_views_slot(MyDatabaseId);
	Latch *latch;

	if (slot == NULL)
		return !needed || start_worker(MyDatabaseId);

	pg_atomic_fetch_add_u64(&slot->wakes, 1);
	ConditionVariableBroadcast(&slot->woken);
	if ((latch = slot->latch) == NULL)
		return start_worker(MyDatabaseId);
	SetLatch(latch);
	return true;
}

TippyViewSlot *
tippy_views_need_worker(int level)
{
	TippyViewSlot *slot = tippy_views_wake(true) ? tippy_views_slot(MyDatabaseId) : NULL;

	if (slot == NULL)
		ereport(level, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED), errmsg("could not start a worker for views"),
						errhint("Increase max_worker_processes by one for each database that has views.")));
	return slot;
}

void
tippy_views_ask_to_trim(void)
{
	TippyViewSlot *slot = tippy_views_slot(MyDatabaseId);

	/* In a cluster the worker looks once a second. */
	if (slot != NULL)
		pg_atomic_write_u32(&slot->trim_wanted, 1);
}

void
tippy_views_report(TippyViewStatus *shared, const TippyViewStatus *status)
{
	bool is_news = shared->view != status->view || shared->reached != status->reached ||
				   shared->error_code != status->error_code || shared->failed_after != status->failed_after ||
				   shared->held_up != status->held_up;

	LWLockAcquire(tippy_views_lock, LW_EXCLUSIVE);
	*shared = *status;
	LWLockRelease(tippy_views_lock);
	if (is_news)
		ConditionVariableBroadcast(&own_slot->reported);
}

void
tippy_views_interrupt(Oid database)
{
	TippyViewSlot *slot;

	LWLockAcquire(tippy_views_lock, LW_EXCLUSIVE);
	if ((slot = tippy_views_slot(database)) != NULL && slot->worker != 0)
		(void) kill(slot->worker, SIGTERM);
	LWLockRelease(tippy_views_lock);
}

void
tippy_views_forget_database(Oid database)
{
	TippyViewSlot *slot;

	LWLockAcquire(tippy_views_lock, LW_EXCLUSIVE);
	(void) unlink(mark_path(database));
	if ((slot = tippy_views_slot(database)) != NULL && slot->worker == 0)
		slot->database = InvalidOid;
	LWLockRelease(tippy_views_lock);
}

static bool
is_marked(Oid database)
{
	return access(mark_path(database), F_OK) == 0;
}

/* Call with the lock held. */
static void
vacate(void)
{
	own_slot->worker = 0;
	own_slot->latch = NULL;
	own_slot->next_launch = tippy_now_ms() + 2000 * (int64) RESTART_SECONDS;
	memset(own_slot->statuses, 0, sizeof(own_slot->statuses));
	if (!is_marked(own_slot->database))
		own_slot->database = InvalidOid;
	own_slot = NULL;
}

static void
detach(int code, Datum argument)
{
	LWLockAcquire(tippy_views_lock, LW_EXCLUSIVE);
	if (own_slot != NULL)
		vacate();
	LWLockRelease(tippy_views_lock);
}

TippyViewSlot *
tippy_views_attach(Oid database)
{
	TippyViewSlot *slot;

	on_shmem_exit(detach, 0);
	LWLockAcquire(tippy_views_lock, LW_EXCLUSIVE);
	slot = is_marked(database) ? claim_slot(database) : tippy_views_slot(database);
	if (slot != NULL && slot->worker == 0)
	{
		slot->worker = MyProcPid;
		slot->latch = MyLatch;
		own_slot = slot;
	}
	LWLockRelease(tippy_views_lock);
	return own_slot;
}

void
tippy_views_release(void)
{
	LWLockAcquire(tippy_views_lock, LW_EXCLUSIVE);
	(void) unlink(mark_path(own_slot->database));
	vacate();
	LWLockRelease(tippy_views_lock);
}

bool
tippy_views_lock_creation(LOCKMODE mode, bool wait)
{
	LOCKTAG tag;

	SET_LOCKTAG_OBJECT(tag, MyDatabaseId, AccessMethodRelationId, InvalidOid, TIPPY_MAX_VIEWS);
	return LockAcquire(&tag, mode, false, !wait) != LOCKACQUIRE_NOT_AVAIL;
}

static void
start_marked_workers(void)
{
	DIR *directory = AllocateDir(MARKS);
	struct dirent *file;

	if (directory == NULL)
		return;
	while ((file = ReadDirExtended(directory, MARKS, LOG)) != NULL)
	{
		Oid database = atooid(file->d_name);

		if (!OidIsValid(database))
			continue;
		if (!SearchSysCacheExists1(DATABASEOID, ObjectIdGetDatum(database)))
			tippy_views_forget_database(database);
		else if (!start_worker(database))
			ereport(WARNING,
					(errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
					 errmsg("could not start a worker for the views of database %u", database),
					 errhint("Increase max_worker_processes.  At most %d databases can have views.", MAX_SLOTS)));
	}
	FreeDir(directory);
}

uint64
tippy_views_take_wakes(TippyViewSlot *slot, uint64 seen)
{
	if (pg_atomic_read_u64(&slot->wakes) != seen)
		pg_usleep(HEAD_START_US);
	return pg_atomic_read_u64(&slot->wakes);
}

void
tippy_views_shared_init(void)
{
	static const TippySharedArea area = {"tippy view workers", 1, area_size, area_start};

	tippy_shared_request(&area);
	tippy_janitor_hook = start_marked_workers;
}
