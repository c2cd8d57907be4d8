/*
 * build.c
 *	  The worker that reads this node's rows for a follower that needs a new copy.
 *
 * It hands its frames to the sender through a queue, and so goes at the
 * follower's pace.  It gives up rather than keep a schema change waiting; the
 * sender then starts another.
 */
#include "postgres.h"

#include "access/relation.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "miscadmin.h"
#include "replication/message.h"
#include "storage/dsm.h"
#include "storage/lmgr.h"
#include "storage/proc.h"
#include "storage/shm_mq.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "common/compat.h"
#include "common/waits.h"
#include "repl/build.h"
#include "repl/entry.h"
#include "repl/repl.h"
#include "repl/state.h"

#define QUEUE_SIZE ((Size) 1024 * 1024)
#define YIELD_CHECK_MS 100

struct TippyBuild
{
	dsm_segment *segment;
	shm_mq_handle *queue;
	BackgroundWorkerHandle *worker;
	bool complete;
};

PGDLLEXPORT void tippy_builder_main(Datum argument);

static shm_mq_handle *frames;
static Oid scanned_table;

TippyBuild *
tippy_build_start(TippyNodeId follower)
{
	dsm_segment *segment = dsm_create(QUEUE_SIZE, 0);
	shm_mq *queue = shm_mq_create(dsm_segment_address(segment), QUEUE_SIZE);
	BackgroundWorkerHandle *worker;
	TippyBuild *build;

	dsm_pin_mapping(segment);
	shm_mq_set_receiver(queue, MyProc);
	worker = tippy_repl_launch("tippy builder", "tippy_builder_main", follower, dsm_segment_handle(segment));
	if (worker == NULL)
	{
		dsm_detach(segment);
		return NULL;
	}

	build = palloc(sizeof(TippyBuild));
	*build = (TippyBuild){segment, shm_mq_attach(queue, segment, worker), worker, false};
	return build;
}

TippyBuildResult
tippy_build_next(TippyBuild *build, TippyFrame *frame)
{
	Size length;
	void *bytes;
	shm_mq_result result = shm_mq_receive(build->queue, &length, &bytes, true);

	if (result == SHM_MQ_WOULD_BLOCK)
		return TIPPY_BUILD_WAIT;
	if (result != SHM_MQ_SUCCESS || !tippy_frame_parse_header(frame, bytes))
		return TIPPY_BUILD_FAILED;
	build->complete = frame->flags & TIPPY_FRAME_LAST;
	return TIPPY_BUILD_FRAME;
}

void
tippy_build_end(TippyBuild *build)
{
	if (!build->complete)
		TerminateBackgroundWorker(build->worker);
	shm_mq_detach(build->queue);
	dsm_detach(build->segment);
	pfree(build->worker);
	pfree(build);
}

/* A weak lock is refused only if somebody holds or awaits a strong one. */
static void
yield_to_schema_change(void)
{
	if (!OidIsValid(scanned_table))
		return;
	if (!ConditionalLockRelationOid(scanned_table, RowShareLock))
		ereport(ERROR, (errcode(ERRCODE_LOCK_NOT_AVAILABLE),
						errmsg("giving up a new copy for now, since another process needs a table exclusively")));
	UnlockRelationOid(scanned_table, RowShareLock);
}

static void
send_frame(const TippyFrame *frame)
{
	for (;;)
	{
		shm_mq_result result = shm_mq_send(frames, TippyFrameSize(frame), frame->bytes, true, true);

		CHECK_FOR_INTERRUPTS();
		if (result == SHM_MQ_DETACHED)
			ereport(ERROR, (errcode(ERRCODE_CONNECTION_FAILURE), errmsg("the sender no longer wants the new copy")));
		yield_to_schema_change();
		if (result == SHM_MQ_SUCCESS)
			return;

		(void) WaitLatch(MyLatch, WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, YIELD_CHECK_MS,
						 tippy_wait_event(TIPPY_WAIT_IDLE));
		ResetLatch(MyLatch);
	}
}

/*
 * Take a snapshot that sees exactly the entries up to the returned position.
 * A writer holds the commit lock from before its commit record until it is
 * visible, so nobody is in between while we have it.
 */
static XLogRecPtr
cut_log(Snapshot *snapshot)
{
	LOCKTAG tag = tippy_repl_lock_tag(TIPPY_LOCK_COMMIT, InvalidOid);
	XLogRecPtr position;

	SetConfigOption("lock_timeout", "2s", PGC_SUSET, PGC_S_OVERRIDE);
	(void) LockAcquire(&tag, ExclusiveLock, false, false);
	*snapshot = RegisterSnapshot(GetTransactionSnapshot());
	position = tippy_log_logical_message(TIPPY_CUT_PREFIX, "", 0, false);
	LockRelease(&tag, ExclusiveLock, false);

	XLogFlush(position);
	tippy_repl_wake(&tippy_repl_state()->decoder_latch);
	return position;
}

static void
put_table(TippyEntryWriter *entry, Oid relid, Snapshot snapshot)
{
	Relation rel = try_relation_open(relid, AccessShareLock);

	if (rel == NULL)
		return;
	scanned_table = relid;
	if (tippy_is_replicated_kind(rel))
		tippy_entry_put_rows(entry, rel, snapshot, false);
	scanned_table = InvalidOid;
	relation_close(rel, AccessShareLock);
}

static void
put_decisions(TippyEntryWriter *entry, Snapshot snapshot)
{
	TippyNodeSet coordinators = tippy_hosted_by(tippy_map(), tippy_map()->self);
	ListCell *cell;

	foreach (cell, tippy_decisions_read(snapshot))
	{
		TippyDecision *decision = lfirst(cell);

		if (coordinators & TIPPY_NODE_BIT(TippyDecisionCoordinator(decision->id)))
			tippy_entry_put_decision(entry, decision->id, decision->writers);
	}
}

static uint64
own_tenure(void)
{
	const TippyMap *map = tippy_map();

	return map->nodes[map->self].tenure;
}

void
tippy_builder_main(Datum argument)
{
	dsm_segment *segment;
	TippyEntryWriter entry;
	Snapshot snapshot;
	XLogRecPtr position;
	uint64 tenure;
	int64 version;
	ListCell *cell;

	tippy_repl_worker_start(InvalidOid, NULL);
	StartTransactionCommand();
	segment = dsm_attach(tippy_repl_launch_argument());
	if (segment == NULL)
		return;
	shm_mq_set_sender(dsm_segment_address(segment), MyProc);
	frames = shm_mq_attach(dsm_segment_address(segment), segment, NULL);

	tenure = own_tenure();
	position = cut_log(&snapshot);
	PushActiveSnapshot(snapshot);
	version = tippy_schema_version_at(snapshot);

	tippy_entry_init(&entry, send_frame);
	tippy_entry_begin(
		&entry, &(TippyFrame){.flags = TIPPY_FRAME_WHOLE, .position = position, .commit_time = GetCurrentTimestamp()});
	tippy_entry_put_integer(&entry, TIPPY_OP_TENURE, tenure);
	tippy_entry_put_marker(&entry, version, TIPPY_ALL_NODES);
	put_decisions(&entry, snapshot);
	foreach (cell, tippy_hosted_by(tippy_map(), tippy_map()->self) != 0 ? tippy_shared_tables() : NIL)
		put_table(&entry, lfirst_oid(cell), snapshot);

	/* A table that was truncated or rewritten since shows the wrong rows to the snapshot. */
	if (tippy_repl_schema_version() != version)
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("giving up a new copy for now, since the schema has changed")));
	if (own_tenure() != tenure)
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("giving up a new copy for now, since shards have changed hands")));
	tippy_entry_end(&entry);

	PopActiveSnapshot();
	UnregisterSnapshot(snapshot);
	dsm_detach(segment);
	CommitTransactionCommand();
}
