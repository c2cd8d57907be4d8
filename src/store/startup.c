/*
 * startup.c
 *	  Bring the store to a known state before recovery begins.
 *
 * This runs in the postmaster, when it has made shared memory and has no
 * children, so a store that cannot be used keeps the whole server from starting.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "miscadmin.h"

#include "common/shared.h"
#include "store/internal.h"

/* What each point saves of shared memory, in the machine's byte order. */
typedef struct SavedState
{
	uint64 creator; /* system identifier of the cluster that made the store */
	uint64 clock_ceiling;
	uint64 open_shard_bytes;
	TippyLocalOrigin origins[TIPPY_MAX_ORIGINS]; /* only those in use */
} SavedState;

StaticAssertDecl(sizeof(SavedState) <= TIPPY_ENGINE_STATE_MAX, "the saved state must fit in a point");

static uint64 creator;

size_t
tippy_save_state(char *to)
{
	SavedState state = {creator, tippy_clock_ceiling(), tippy_shard_open_bytes()};
	size_t size = offsetof(SavedState, origins) + tippy_origins_copy(state.origins) * sizeof(TippyLocalOrigin);

	memcpy(to, &state, size);
	return size;
}

static void
recover_store(void *memory, LWLockPadded *locks)
{
	TippyEngineOptions options = tippy_engine_options();
	SavedState state;
	TippyEngineBuffer saved = {(char *) &state, 0, sizeof(state)};
	TippyEngineError error;
	int norigins;

	creator = GetSystemIdentifier();
	if (!tippy_engine_recover(&options, tippy_backup_being_restored(), &saved, &error))
		tippy_report_fault(FATAL, "open", &error);

	creator = state.creator;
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
	if (IsBinaryUpgrade && creator == GetSystemIdentifier())
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
				 errmsg("pg_upgrade does not carry the rows of tippy tables by itself"),
				 errhint("Make the new data directory afresh, copy directory \"%s\" into it from the old one while "
						 "both servers are stopped, and run pg_upgrade again.",
						 TIPPY_STORE_DIRECTORY)));
}
