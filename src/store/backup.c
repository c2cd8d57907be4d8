/*
 * backup.c
 *	  Tell whether a base backup is running, or is being restored.
 *
 * PostgreSQL keeps its count of backups private, so we watch both ways to start
 * one.  Either is seen before the backup's checkpoint, and until after its end.
 */
#include "postgres.h"

#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/objectaccess.h"
#include "replication/walsender.h"
#include "replication/walsender_private.h"
#include "storage/fd.h"
#include "storage/ipc.h"
#include "utils/fmgroids.h"

#include "common/shared.h"
#include "store/internal.h"

#define START_LOCATION "START WAL LOCATION: "

/* Sessions that have called pg_backup_start(), or are about to. */
static pg_atomic_uint32 *sessions;
static bool counted;

static object_access_hook_type next_object_access_hook;

static Size
sessions_size(void)
{
	return sizeof(*sessions);
}

static void
start_sessions(void *memory, LWLockPadded *locks)
{
	sessions = memory;
	pg_atomic_init_u32(sessions, 0);
}

static void
uncount_session(int code, Datum argument)
{
	if (counted)
		pg_atomic_fetch_sub_u32(sessions, 1);
	counted = false;
}

static void
at_transaction_end(XactEvent event, void *argument)
{
	if (counted && (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT) &&
		get_backup_status() == SESSION_BACKUP_NONE)
		uncount_session(0, 0);
}

/* Called when an expression is prepared, which is in the transaction that evaluates it. */
static void
watch_functions(ObjectAccessType access, Oid class, Oid object, int sub, void *argument)
{
	static bool registered;

	if (next_object_access_hook)
		next_object_access_hook(access, class, object, sub, argument);
	if (access != OAT_FUNCTION_EXECUTE || object != F_PG_BACKUP_START || counted)
		return;

	if (!registered)
	{
		on_shmem_exit(uncount_session, 0);
		RegisterXactCallback(at_transaction_end, NULL);
	}
	registered = counted = true;
	pg_atomic_fetch_add_u32(sessions, 1);
}

void
tippy_backup_init(void)
{
	static const TippySharedArea area = {"tippy backups", 0, sessions_size, start_sessions};

	tippy_shared_request(&area);
	next_object_access_hook = object_access_hook;
	object_access_hook = watch_functions;
}

bool
tippy_backup_is_running(void)
{
	pg_memory_barrier();
	for (int i = 0; i < max_wal_senders; i++)
	{
		const volatile WalSnd *sender = &WalSndCtl->walsnds[i];

		if (sender->pid != 0 && sender->state == WALSNDSTATE_BACKUP)
			return true;
	}
	return pg_atomic_read_u32(sessions) > 0;
}

/* Where the backup that this data directory came from began, if recovery has yet to see its label. */
XLogRecPtr
tippy_backup_being_restored(void)
{
	FILE *label = AllocateFile(BACKUP_LABEL_FILE, "r");
	char line[MAXPGPATH];
	char *rest = line;
	uint64 high = 0;
	uint64 low = 0;

	if (label == NULL && errno == ENOENT)
		return InvalidXLogRecPtr;
	if (label == NULL)
		ereport(FATAL, (errcode_for_file_access(), errmsg("could not read file \"%s\": %m", BACKUP_LABEL_FILE)));

	if (fgets(line, sizeof(line), label) != NULL && strncmp(line, START_LOCATION, strlen(START_LOCATION)) == 0)
	{
		high = strtoul(line + strlen(START_LOCATION), &rest, 16);
		if (*rest == '/')
			low = strtoul(rest + 1, NULL, 16);
	}
	FreeFile(label);

	if (high == 0 && low == 0)
		ereport(FATAL, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("invalid data in file \"%s\"", BACKUP_LABEL_FILE)));
	return high << 32 | low;
}
