/*
 * startup.c
 *	  Bring the store to a known state before recovery begins.
 *
 * This runs in the postmaster, when it has made shared memory and has no
 * children, so a store that cannot be used keeps the whole server from starting.
 */
#include "postgres.h"

#include "access/transam.h"
#include "access/xlog.h"
#include "common/controldata_utils.h"
#include "miscadmin.h"
#include "storage/fd.h"

#include "common/shared.h"
#include "store/hooks.h"
#include "store/internal.h"

/* Holds the format.  It stands outside the store, to tell one that was lost from one that never was. */
#define MARKER "TIPPY_VERSION"
#define FORMAT_TEXT CppAsString2(TIPPY_STORE_FORMAT)

/* What each point saves of shared memory, in the machine's byte order. */
typedef struct SavedState
{
	uint64 creator;	 /* system identifier of the cluster that made the store */
	uint64 next_xid; /* when the server stopped, or zero if it has not */
	uint64 clock_ceiling;
	uint64 open_shard_bytes;
	TippyLocalOrigin origins[TIPPY_MAX_ORIGINS]; /* only those in use */
} SavedState;

StaticAssertDecl(sizeof(SavedState) <= TIPPY_ENGINE_STATE_MAX, "the saved state must fit in a point");

bool (*tippy_engine_recover_hook)(const TippyEngineOptions *options, bool may_create, uint64_t backup_start,
								  TippyEngineBuffer *state, TippyEngineError *error) = tippy_engine_recover;

/* Set in the postmaster; only the storage worker changes its copy. */
static uint64 creator;
static uint64 next_xid;
static bool ready_for_upgrade;

size_t
tippy_save_state(char *to)
{
	SavedState state = {creator, next_xid, tippy_clock_ceiling(), tippy_shard_open_bytes()};
	size_t size = offsetof(SavedState, origins) + tippy_origins_copy(state.origins) * sizeof(TippyLocalOrigin);

	memcpy(to, &state, size);
	return size;
}

/* Call before the last point.  The servers that pg_upgrade runs leave the mark as they found it. */
void
tippy_mark_stopped(void)
{
	if (!IsBinaryUpgrade)
		next_xid = U64FromFullTransactionId(ReadNextFullTransactionId());
}

/*
 * pg_upgrade starts the new cluster at the old one's next transaction id, and a
 * copy of the store is current if it stopped there too.  Checkpoints move the
 * control file on, so this is decided when the server starts.
 */
static bool
is_copy_for_upgrade(const SavedState *state)
{
	bool crc_ok;
	ControlFileData *control = get_controlfile(DataDir, &crc_ok);
	bool current = state->next_xid == U64FromFullTransactionId(control->checkPointCopy.nextXid);

	pfree(control);
	return current && state->creator != GetSystemIdentifier();
}

/* Is there a marker?  Refuses one of another format. */
static bool
read_marker(void)
{
	FILE *file = AllocateFile(MARKER, "r");
	char text[16] = "";

	if (file == NULL && errno == ENOENT)
		return false;
	if (file == NULL || (fgets(text, sizeof(text), file) == NULL && ferror(file)))
		ereport(FATAL, (errcode_for_file_access(), errmsg("could not read file \"%s\": %m", MARKER)));
	FreeFile(file);

	text[strcspn(text, "\n")] = '\0';
	if (strcmp(text, FORMAT_TEXT) != 0)
		ereport(FATAL, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("file \"%s\" names format %s, but this version of tippy reads format %s", MARKER, text,
							   FORMAT_TEXT),
						errhint("Install the version of tippy that wrote this data.")));
	return true;
}

static void
write_marker(void)
{
	FILE *file = AllocateFile(MARKER ".tmp", "w");

	if (file == NULL || fputs(FORMAT_TEXT "\n", file) < 0 || FreeFile(file) != 0)
		ereport(FATAL, (errcode_for_file_access(), errmsg("could not write file \"%s\": %m", MARKER ".tmp")));
	durable_rename(MARKER ".tmp", MARKER, FATAL);
}

static void
recover_store(void *memory, LWLockPadded *locks)
{
	TippyEngineOptions options = tippy_engine_options();
	SavedState state;
	TippyEngineBuffer saved = {(char *) &state, 0, sizeof(state)};
	TippyEngineError error;
	bool marked = read_marker();
	int norigins;

	creator = GetSystemIdentifier();
	if (!tippy_engine_recover_hook(&options, !marked, tippy_backup_being_restored(), &saved, &error))
		tippy_report_fault(FATAL, "open", &error);

	/* To this cluster all its values would be garbage. */
	if (!marked && state.creator != creator && !IsBinaryUpgrade)
		ereport(FATAL, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("directory \"%s\" was made by another database cluster", TIPPY_STORE_DIRECTORY),
						errhint("If you copied it here for pg_upgrade, run that first. If this is a backup, restore "
								"file \"%s\" too.",
								MARKER)));
	if (!marked)
		write_marker();
	if (options.salvage)
		ereport(WARNING, (errmsg("tippy.salvage is on: damaged parts of the tippy store have been given up"),
						  errhint("Turn it off again, and find the lost rows with tippy.verify().")));

	ready_for_upgrade = IsBinaryUpgrade && is_copy_for_upgrade(&state);
	creator = state.creator;
	next_xid = IsBinaryUpgrade ? state.next_xid : 0;
	tippy_clock_restore(state.clock_ceiling);
	tippy_shard_restore(state.open_shard_bytes);
	norigins = (int) ((saved.size - offsetof(SavedState, origins)) / sizeof(TippyLocalOrigin));
	for (int i = 0; i < norigins; i++)
		tippy_origin_restore(&state.origins[i]);
}

static Size
no_size(void)
{
	return 1;
}

/* Call after the areas of the clock and the shards are requested. */
void
tippy_startup_init(void)
{
	static const TippySharedArea area = {"tippy startup", 0, no_size, recover_store};

	tippy_shared_request(&area);
}

void
tippy_store_check_upgrade(void)
{
	if (IsBinaryUpgrade && !ready_for_upgrade)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("the new cluster lacks a current copy of the rows of tippy tables"),
				 errdetail("pg_upgrade does not copy directory \"%s\".", TIPPY_STORE_DIRECTORY),
				 errhint("Start the old server and stop it with no sessions open, make the new data directory afresh, "
						 "copy that directory into it, and run pg_upgrade again.")));
}
