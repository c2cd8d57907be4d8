/*
 * memnode.c
 *	  The joint between PostgreSQL and a store on a memory node: settings, hooks and counters.
 */
#include "postgres.h"

#include <signal.h>

#include "access/htup_details.h"
#include "access/xlog.h"
#include "catalog/objectaccess.h"
#include "funcapi.h"
#include "libpq/auth.h"
#include "libpq/pqsignal.h"
#include "miscadmin.h"
#include "replication/walsender.h"
#include "storage/fd.h"
#include "utils/fmgroids.h"
#include "utils/guc.h"
#include "utils/wait_event.h"

#include "common/shared.h"
#include "common/waits.h"
#include "common/worker.h"
#include "memnode/memnode.h"
#include "memnode/remote.h"
#include "store/hooks.h"
#include "store/internal.h"

/* A reader's socket, and with RDMA its two channels and the device. */
#define READER_DESCRIPTORS 4

#define QUEUE_POLL_MS 10

PG_FUNCTION_INFO_V1(tippy_memory_node_stats);

static char *address;
static char *secret_file;
static int timeout = 10 * 1000;

static TippyRemoteStatus *status;

static ClientAuthentication_hook_type next_authentication_hook;
static object_access_hook_type next_object_access_hook;

static uint64
load(const uint64_t *shared)
{
	return __atomic_load_n(shared, __ATOMIC_RELAXED);
}

static TippyRemoteOptions
remote_options(bool (*is_interrupted)(void))
{
	return (TippyRemoteOptions){
		.address = address,
		.secret_file = secret_file,
		.cluster = GetSystemIdentifier(),
		.timeout_ms = timeout,
		.start_timeout_ms = tippy_store_timeout,
		.status = status,
		.is_interrupted = is_interrupted,
	};
}

/* The postmaster's own note of these signals is private, so they are held back while it waits for a node. */
static bool
is_shutdown_pending(void)
{
	sigset_t pending;

	sigpending(&pending);
	return sigismember(&pending, SIGTERM) || sigismember(&pending, SIGINT) || sigismember(&pending, SIGQUIT);
}

static bool
recover(const TippyEngineOptions *options, bool may_create, uint64_t backup_start, TippyEngineBuffer *state,
		TippyEngineError *error)
{
	TippyRemoteOptions remote = remote_options(is_shutdown_pending);
	TippyRemoteMove move;
	sigset_t before;
	bool recovered;

	sigprocmask(SIG_BLOCK, &BlockSig, &before);
	if (address[0] != '\0')
		ereport(LOG, (errmsg("connecting to memory node \"%s\"", address)));
	recovered = tippy_remote_recover(&remote, options, may_create, backup_start, state, &move, error);
	sigprocmask(SIG_SETMASK, &before, NULL);

	if (!recovered)
		return false;
	if (move == TIPPY_REMOTE_MOVED_IN)
		ereport(LOG, (errmsg("moved the tippy store to memory node \"%s\"", address)));
	else if (move == TIPPY_REMOTE_MOVED_OUT)
		ereport(LOG,
				(errmsg("moved the tippy store from its memory node to local disk"),
				 errhint("The node keeps the store, which file \"" TIPPY_STORE_DIRECTORY "/memory_node.old\" names.  "
						 "Remove it only if no other copy of this data directory uses it.")));
	return true;
}

static TippyEngine *
open_engine(const TippyEngineOptions *options, TippyEngineError *error)
{
	TippyRemoteOptions remote = remote_options(NULL);

	return tippy_remote_open(&remote, options, error);
}

/*
 * A full node must be able to be emptied.  So deletions do not come here, and
 * copies of other nodes' rows pass, for their deletions queue behind them.
 */
static void
check_room(void)
{
	uint64 needed = load(&status->needed_bytes);
	uint64 allowed = load(&status->allowed_bytes);

	if (unlikely(allowed > 0 && needed >= allowed) && !tippy_is_worker)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("memory node \"%s\" is full", address),
						errdetail("It takes new values while it needs less than %llu kB, and needs %llu kB.",
								  (unsigned long long) allowed / 1024, (unsigned long long) needed / 1024),
						errhint("Delete rows or drop tables and then call tippy.compact(), or restart tippy-memnode "
								"with more --memory or --memory-per-store.")));
}

/* Other interrupts can wait for the read, which then need not begin again. */
static bool
is_cancelled(void)
{
	return (QueryCancelPending || ProcDiePending) && INTERRUPTS_CAN_BE_PROCESSED();
}

static bool
read_table(const TippyTable *table, uint64 offset, Size size, char *to)
{
	static TippyRemoteReader *reader;
	bool done;

	if (unlikely(reader == NULL))
	{
		TippyRemoteOptions remote = remote_options(is_cancelled);

		reader = tippy_remote_reader_create(&remote, TIPPY_STORE_DIRECTORY);
		if (reader == NULL)
			return false;
		for (int i = 0; i < READER_DESCRIPTORS; i++)
			ReserveExternalFD();
	}

	pgstat_report_wait_start(tippy_wait_event(TIPPY_WAIT_MEMORY_NODE));
	done = tippy_remote_read(reader, table, offset, size, to);
	pgstat_report_wait_end();
	if (!done)
		CHECK_FOR_INTERRUPTS();
	return done;
}

/*
 * A backup gets the store only if its checkpoint waits for the worker.  That of
 * a standby never does, and that of a primary does while the queue is open.
 */
static void
prepare_for_backup(int level)
{
	TippyWait wait = {0};

	if (RecoveryInProgress())
		ereport(level, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("a standby on a memory node cannot serve base backups or physical replication"),
						errhint("Use the primary, or a standby whose tippy.memory_node is empty.")));
	tippy_worker_need();
	while (!tippy_queue_is_open())
		tippy_wait_nap(&wait, QUEUE_POLL_MS);
}

static void
check_connection(Port *port, int outcome)
{
	if (next_authentication_hook)
		next_authentication_hook(port, outcome);
	if (outcome == STATUS_OK && am_walsender && !am_db_walsender)
		prepare_for_backup(FATAL);
}

static void
check_function(ObjectAccessType access, Oid class, Oid object, int sub, void *argument)
{
	if (access == OAT_FUNCTION_EXECUTE && object == F_PG_BACKUP_START)
		prepare_for_backup(ERROR);
	if (next_object_access_hook)
		next_object_access_hook(access, class, object, sub, argument);
}

static Size
status_size(void)
{
	return sizeof(*status);
}

static void
start_status(void *memory, LWLockPadded *locks)
{
	status = memory;
}

void
tippy_memnode_init(void)
{
	static const TippySharedArea area = {"tippy memory node", 0, status_size, start_status};

	DefineCustomStringVariable("tippy.memory_node", "The host:port of the tippy-memnode that holds the store.",
							   "Empty for local disk. The store is moved when the server starts.", &address, "",
							   PGC_POSTMASTER, 0, NULL, NULL, NULL);
	DefineCustomStringVariable("tippy.memory_node_secret_file", "The file with the memory node's shared secret.", NULL,
							   &secret_file, "", PGC_POSTMASTER, GUC_SUPERUSER_ONLY, NULL, NULL, NULL);
	DefineCustomIntVariable("tippy.memory_node_timeout", "Silence after which the memory node counts as lost.", NULL,
							&timeout, timeout, 200, 3600 * 1000, PGC_POSTMASTER, GUC_UNIT_MS, NULL, NULL, NULL);

	tippy_shared_request(&area);
	tippy_engine_recover_hook = recover;
	if (address[0] == '\0')
		return;

	/* A check hook would only warn, and the default that took its place would move the store. */
	if (!tippy_remote_is_address(address))
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE),
						errmsg("invalid value for parameter \"tippy.memory_node\": \"%s\"", address),
						errhint("Give a host and a port, such as \"10.0.0.5:7432\" or \"[::1]:7432\".")));
	tippy_engine_open_hook = open_engine;
	tippy_store_put_hook = check_room;
	tippy_table_read_hook = read_table;
	next_authentication_hook = ClientAuthentication_hook;
	ClientAuthentication_hook = check_connection;
	next_object_access_hook = object_access_hook;
	object_access_hook = check_function;
}

Datum
tippy_memory_node_stats(PG_FUNCTION_ARGS)
{
	const uint64_t *counters[] = {
		&status->reads,			 &status->writes,		   &status->requests,	 &status->bytes_sent,
		&status->bytes_received, &status->tcp_connections, &status->queue_pairs, &status->resident_bytes,
		&status->needed_bytes,	 &status->allowed_bytes,   &status->is_lost,
	};
	Datum values[lengthof(counters)];
	bool nulls[lengthof(counters)] = {0};
	TupleDesc descriptor;

	if (get_call_result_type(fcinfo, NULL, &descriptor) != TYPEFUNC_COMPOSITE || descriptor->natts != lengthof(values))
		elog(ERROR, "incorrect number of output arguments");
	for (int i = 0; i < lengthof(values); i++)
		values[i] = UInt64GetDatum(load(counters[i]));
	PG_RETURN_DATUM(HeapTupleGetDatum(heap_form_tuple(descriptor, values, nulls)));
}
