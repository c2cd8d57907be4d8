/*
 * receive.c
 *	  A follower's end of a stream: store what arrives, and say how far it goes.
 *
 * This runs in an ordinary backend.  It takes no lock on a table, so that an
 * acknowledgement never waits for a user.
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "miscadmin.h"

#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "cluster/settings.h"
#include "common/allocator.h"
#include "common/compat.h"
#include "common/wire.h"
#include "repl/protocol.h"
#include "repl/repl.h"
#include "repl/state.h"

PG_FUNCTION_INFO_V1(tippy_receive);

/* The stream that this session has said hello to. */
static TippyNodeId source_id = TIPPY_NO_NODE;
static uint64 session;
static TippyLogControl caller_log;
static TippyLogWriter incoming;
static XLogRecPtr snapshot_position;
static XLogRecPtr open_entry;

/* Guards the source's files and its shared state.  An abort unlocks. */
void
tippy_source_lock(TippyNodeId source)
{
	LOCKTAG tag = tippy_repl_lock_tag(TIPPY_LOCK_SOURCE, source);

	(void) LockAcquire(&tag, ExclusiveLock, true, false);
}

void
tippy_source_unlock(TippyNodeId source)
{
	LOCKTAG tag = tippy_repl_lock_tag(TIPPY_LOCK_SOURCE, source);

	LockRelease(&tag, ExclusiveLock, true);
}

static void
set_source(TippyNodeId id, TippyCopyState copy_state, XLogRecPtr received, bool discarded)
{
	TippyReplState *state = tippy_repl_state();
	TippySource *source = &state->sources[id];

	SpinLockAcquire(&state->mutex);
	source->state = copy_state;
	source->received = received;
	if (discarded)
	{
		source->generation++;
		source->acknowledged = source->applied = source->settled = source->repaired = InvalidXLogRecPtr;
	}
	SpinLockRelease(&state->mutex);

	/* The sender starts the apply workers. */
	tippy_repl_wake(&source->apply_latch);
	tippy_repl_wake(&state->sender_latch);
}

/* Show apply a stored log that goes on.  The caller holds the source's lock. */
void
tippy_source_resume(TippyNodeId source, const TippyLogControl *control, XLogRecPtr received)
{
	TippyReplState *state = tippy_repl_state();

	SpinLockAcquire(&state->mutex);
	state->sources[source].repaired = control->repaired;
	SpinLockRelease(&state->mutex);
	set_source(source, control->state, received, false);
}

/*
 * Throw a source's log away, and leave its copy in the given state.  The caller
 * holds the source's lock.  The copy is void first, in case of a crash between.
 */
void
tippy_source_discard(TippyNodeId source, TippyLogControl *control, TippyCopyState copy_state)
{
	set_source(source, TIPPY_COPY_VOID, InvalidXLogRecPtr, true);
	control->state = TIPPY_COPY_VOID;
	control->repaired = InvalidXLogRecPtr;
	tippy_log_write_control(source, control);
	tippy_log_remove_segments(source);

	if (copy_state != TIPPY_COPY_VOID)
	{
		control->state = copy_state;
		tippy_log_write_control(source, control);
		set_source(source, copy_state, InvalidXLogRecPtr, false);
	}
}

static bool
map_says_follow(const TippyMap *map, TippyNodeId source)
{
	return map->self != TIPPY_NO_NODE && (map->members & TIPPY_NODE_BIT(source)) &&
		   (map->nodes[source].followers & TIPPY_NODE_BIT(map->self));
}

/* Has a source chosen other followers, or been removed, since we last heard from it? */
bool
tippy_source_is_abandoned(TippyNodeId source, const TippyLogControl *control)
{
	const TippyMap *map = tippy_map();

	return map->self != TIPPY_NO_NODE && ((map->members | tippy_records()->retired) & TIPPY_NODE_BIT(source)) &&
		   map->revision > control->revision && !map_says_follow(map, source);
}

static void
malformed(const char *why)
{
	ereport(ERROR, (errcode(ERRCODE_PROTOCOL_VIOLATION), errmsg("invalid replication message"),
					errdetail_internal("%s", why)));
}

/* Check who is calling whom, and return the caller's id. */
static TippyNodeId
read_hello(StringInfo message, TippyLogControl *log, XLogRecPtr *wal_end)
{
	const TippyMap *map;
	int version = pq_getmsgbyte(message);
	TippyNodeId id;
	const char *source;
	const char *target;

	tippy_protocol_check(version);
	id = pq_getmsgbyte(message);
	source = tippy_wire_get_string(message);
	target = tippy_wire_get_string(message);
	*log = (TippyLogControl){0};
	log->epoch = pq_getmsgint64(message);
	log->system = pq_getmsgint64(message);
	log->birth = pq_getmsgint64(message);
	*wal_end = pq_getmsgint64(message);
	pq_getmsgend(message);

	/* The caller may have heard from etcd first. */
	if (id < TIPPY_MAX_NODES && !map_says_follow(tippy_map(), id))
		tippy_map_sync();
	map = tippy_map();
	log->revision = map->revision;

	if (id >= TIPPY_MAX_NODES || !map_says_follow(map, id) || strcmp(source, NameStr(map->nodes[id].name)) != 0 ||
		strcmp(target, NameStr(map->nodes[map->self].name)) != 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("this node does not know that it is \"%s\" and follows \"%s\"", target, source),
						errhint("If this persists, check tippy.advertise and that both nodes reach etcd.")));
	return id;
}

/* A source that has been failed over gets neither an acknowledgement nor a lease. */
static void
check_epoch(TippyNodeId id, uint64 stored)
{
	const TippyNode *node = &tippy_map()->nodes[id];
	uint64 epoch = Max(stored, node->epoch);

	if (caller_log.epoch < epoch && tippy_fenced())
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("cannot accept epoch " UINT64_FORMAT " of node \"%s\" after epoch " UINT64_FORMAT,
							   caller_log.epoch, NameStr(node->name), epoch)));
}

/* Refuse a source that lacks commits which this node holds: to take its log would destroy what may be their only copy. */
static void
check_caller(TippyNodeId id, const TippyLogControl *stored, XLogRecPtr received, XLogRecPtr wal_end)
{
	const TippyNode *node = &tippy_map()->nodes[id];
	const char *lost = TIPPY_SQLSTATE_LOST_COMMITS;
	XLogRecPtr shared_history = stored->birth == caller_log.birth ? wal_end : caller_log.birth;

	check_epoch(id, stored->epoch);
	if (caller_log.epoch == stored->epoch && !XLogRecPtrIsInvalid(received) &&
		(stored->system != caller_log.system || received > shared_history))
		ereport(ERROR,
				(errcode(MAKE_SQLSTATE(lost[0], lost[1], lost[2], lost[3], lost[4])),
				 errmsg("node \"%s\" has lost commits that this node holds", NameStr(node->name)),
				 errdetail("This node has its log up to %X/%X.", LSN_FORMAT_ARGS(received)),
				 errhint("Was it restored from a backup?  To give those commits up, stop this node and remove its "
						 "directory tippy_log/%u/from_%d.",
						 MyDatabaseId, id)));
}

/* Take the stream over from any earlier session.  Returns with the source locked. */
static void
handle_hello(StringInfo message, TippyNodeId *id)
{
	TippyReplState *state = tippy_repl_state();
	TippyLogControl control;
	XLogRecPtr wal_end;
	XLogRecPtr received;
	bool usable;

	tippy_keep_freed_memory();
	*id = read_hello(message, &caller_log, &wal_end);
	tippy_source_lock(*id);

	usable = tippy_log_read_control(*id, &control) && control.state != TIPPY_COPY_VOID;
	SpinLockAcquire(&state->mutex);
	received = usable ? state->sources[*id].received : InvalidXLogRecPtr;
	SpinLockRelease(&state->mutex);
	check_caller(*id, &control, received, wal_end);

	/* Recovery cuts off an incomplete entry, so its writer must be out first. */
	SpinLockAcquire(&state->mutex);
	session = ++state->sources[*id].session;
	SpinLockRelease(&state->mutex);
	usable = usable && tippy_log_recover(&incoming, *id) && !XLogRecPtrIsInvalid(incoming.last);
	check_caller(*id, &control, usable ? incoming.last : InvalidXLogRecPtr, wal_end);

	if (usable && control.epoch == caller_log.epoch && control.system == caller_log.system &&
		control.birth == caller_log.birth)
	{
		control.revision = caller_log.revision;
		tippy_log_write_control(*id, &control);
		snapshot_position = control.snapshot;
		tippy_source_resume(*id, &control, incoming.last);
	}
	else
	{
		snapshot_position = InvalidXLogRecPtr;
		tippy_source_discard(*id, &caller_log, TIPPY_COPY_VOID);
	}
}

static void
begin_snapshot(TippyNodeId id, const TippyFrame *frame)
{
	caller_log.snapshot = snapshot_position = frame->position;
	tippy_source_discard(id, &caller_log, TIPPY_COPY_LOADING);
	tippy_log_create(&incoming, id, InvalidXLogRecPtr);
}

static bool
continues_log(const TippyFrame *frame)
{
	if (frame->part != incoming.next_part)
		return false;
	if (frame->part > 0)
		return frame->position == open_entry;
	return frame->previous == incoming.last;
}

/* A copy that cannot keep up is given up before its log fills the disk. */
static void
limit_backlog(TippyNodeId id)
{
	XLogRecPtr applied = tippy_repl_read(&tippy_repl_state()->sources[id].applied);

	if ((XLogRecPtrIsInvalid(applied) && tippy_repl_state()->sources[id].state == TIPPY_COPY_WHOLE) ||
		!tippy_log_is_overfull(id, applied))
		return;
	ereport(LOG, (errmsg("giving up the copy of node \"%s\", which will build a new one",
						 NameStr(tippy_map()->nodes[id].name)),
				  errdetail("More than tippy.max_log_size of its log has yet to be applied.")));
	tippy_source_discard(id, &caller_log, TIPPY_COPY_VOID);
}

/* Returns with the source locked. */
static void
handle_data(StringInfo message, TippyNodeId id)
{
	TippyReplState *state = tippy_repl_state();
	TippySource *source = &state->sources[id];
	uint64 tenure = pq_getmsgint64(message);
	XLogRecPtr acknowledged = pq_getmsgint64(message);
	XLogRecPtr needed = pq_getmsgint64(message);
	XLogRecPtr before = incoming.last;
	bool news;

	tippy_source_lock(id);
	check_epoch(id, 0);
	if (source->session != session && tippy_fenced())
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("this replication session has been superseded")));

	while (message->cursor < message->len)
	{
		TippyFrame frame;

		if (!tippy_frame_parse(&frame, message->data + message->cursor, message->len - message->cursor))
			malformed("A frame is damaged.");
		message->cursor += (int) TippyFrameSize(&frame);

		if ((frame.flags & TIPPY_FRAME_WHOLE) && frame.part == 0)
		{
			begin_snapshot(id, &frame);
			before = InvalidXLogRecPtr;
		}
		if (source->state == TIPPY_COPY_VOID)
			return;
		if (!continues_log(&frame))
			malformed("A frame does not continue the log that this node holds.");
		open_entry = frame.position;
		if (tippy_log_append(&incoming, &frame))
			limit_backlog(id);
	}
	if (source->state == TIPPY_COPY_VOID)
		return;
	if (incoming.last != before)
		tippy_log_sync(&incoming);

	/* Apply tells the source's rows by the map, and so must not get ahead of it. */
	if (tippy_map()->nodes[id].tenure < tenure)
		acknowledged = InvalidXLogRecPtr;

	SpinLockAcquire(&state->mutex);
	source->received = incoming.last;
	source->acknowledged = Max(source->acknowledged, acknowledged);
	source->needed = needed;
	news = Min(source->received, source->acknowledged) > source->applied;
	SpinLockRelease(&state->mutex);
	if (news)
		tippy_repl_wake(&source->apply_latch);
}

Datum
tippy_receive(PG_FUNCTION_ARGS)
{
	bytea *argument = PG_GETARG_BYTEA_PP(0);
	StringInfoData message = {.data = VARDATA_ANY(argument), .len = VARSIZE_ANY_EXHDR(argument)};
	TippyNodeId id = source_id;
	TippyReplState *state;
	TippySource source;
	StringInfoData answer;
	int64 lease_end;
	int kind;

	PreventCommandDuringRecovery("tippy.receive()");
	if (!tippy_in_cluster())
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("this database is not a member of a cluster")));
	state = tippy_repl_state();

	/* After an error the files are in an unknown state, and the session must say hello again. */
	source_id = TIPPY_NO_NODE;
	kind = pq_getmsgbyte(&message);
	if (kind == TIPPY_MESSAGE_HELLO)
		handle_hello(&message, &id);
	else if (kind == TIPPY_MESSAGE_DATA && id != TIPPY_NO_NODE)
		handle_data(&message, id);
	else
		malformed("A session begins with hello, and goes on with data.");
	source_id = id;

	lease_end = tippy_now_ms() + tippy_failure_timeout;
	SpinLockAcquire(&state->mutex);
	state->sources[id].lease_end = Max(state->sources[id].lease_end, lease_end);
	source = state->sources[id];
	SpinLockRelease(&state->mutex);
	tippy_source_unlock(id);

	pq_begintypsend(&answer);
	pq_sendbyte(&answer, source.state);
	pq_sendint64(&answer, source.received);
	pq_sendint64(&answer, source.applied);
	pq_sendint64(&answer, snapshot_position);
	pq_sendint32(&answer, tippy_failure_timeout);
	PG_RETURN_BYTEA_P(pq_endtypsend(&answer));
}
