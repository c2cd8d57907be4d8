/*
 * sealed.c
 *	  Work on the logs that this node holds, while shards change hands.
 *
 * An heir and the other followers bring their copies of a failed node's log to
 * one length.  The heir then carries the log on, with an entry for each part that
 * was left prepared; those take the positions that follow the last by one.
 */
#include "postgres.h"

#include "access/xlog.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "common/waits.h"
#include "repl/handover.h"
#include "repl/state.h"

#define READ_SIZE (4 * 1024 * 1024)
#define RECHECK_MS 2

static TippyLogWriter writer;

/* Lock and seal a log.  If it is whole, it is left open in "writer". */
static TippySealedLog
open_sealed(TippyNodeId source, uint64 epoch)
{
	TippyReplState *state = tippy_repl_state();
	TippyLogControl control;

	tippy_source_lock(source);
	if (!tippy_log_read_control(source, &control) || control.epoch > epoch)
		return (TippySealedLog){0};

	SpinLockAcquire(&state->mutex);
	state->sources[source].session++;
	SpinLockRelease(&state->mutex);
	if (control.epoch < epoch)
	{
		control.epoch = epoch;
		tippy_log_write_control(source, &control);
	}

	if (control.state != TIPPY_COPY_WHOLE || !tippy_log_recover(&writer, source))
		return (TippySealedLog){0};
	tippy_source_resume(source, &control, writer.last);
	return (TippySealedLog){true, control.birth, writer.last};
}

static void
close_sealed(TippyNodeId source, TippySealedLog *log)
{
	TippyReplState *state = tippy_repl_state();

	if (log->whole)
	{
		tippy_log_sync(&writer);
		tippy_log_close(&writer);
		SpinLockAcquire(&state->mutex);
		state->sources[source].received = log->last = writer.last;
		SpinLockRelease(&state->mutex);
	}
	tippy_source_unlock(source);
}

TippySealedLog
tippy_sealed_extend(TippyNodeId source, uint64 epoch, StringInfo frames)
{
	TippySealedLog log = open_sealed(source, epoch);
	TippyFrame frame;

	while (log.whole && frames != NULL &&
		   tippy_frame_parse(&frame, frames->data + frames->cursor, frames->len - frames->cursor))
	{
		frames->cursor += (int) TippyFrameSize(&frame);
		if (frame.position > writer.last && frame.previous == writer.last && frame.part == writer.next_part)
			(void) tippy_log_append(&writer, &frame);
	}
	close_sealed(source, &log);
	return log;
}

bool
tippy_sealed_read(TippyNodeId source, XLogRecPtr after, XLogRecPtr last, StringInfo frames)
{
	TippyLogReader reader;
	TippyFrame frame;
	bool found = true;

	tippy_log_begin_read(&reader, source, after);
	while (found && reader.position < last && (reader.next_part > 0 || frames->len < READ_SIZE))
	{
		found = tippy_log_read(&reader, &frame) && !(frame.flags & TIPPY_FRAME_WHOLE) &&
				frames->len < MaxAllocSize - READ_SIZE;
		if (found)
			appendBinaryStringInfo(frames, frame.bytes, (int) TippyFrameSize(&frame));
	}
	tippy_log_end_read(&reader);
	return found;
}

/* Where to read from to see all that follows a position, or as much of it as follows the snapshot. */
static XLogRecPtr
readable_from(TippyNodeId source, XLogRecPtr position)
{
	TippyLogControl control;
	XLogRecPtr first = tippy_log_first(source);

	(void) tippy_log_read_control(source, &control);
	return Max(Max(position, first), control.snapshot);
}

List *
tippy_sealed_parts(TippyNodeId source, XLogRecPtr last)
{
	XLogRecPtr settled;
	List *parts;

	/* The lock keeps the log from being trimmed. */
	tippy_source_lock(source);
	settled = tippy_repl_read(&tippy_repl_state()->sources[source].settled);
	parts = tippy_parts_scan(source, readable_from(source, settled), last);
	tippy_source_unlock(source);
	return parts;
}

static void
append_frame(const TippyFrame *frame)
{
	(void) tippy_log_append(&writer, frame);
}

List *
tippy_sealed_finish(TippyNodeId source, uint64 epoch, List *parts, bool commit)
{
	TippySealedLog log = open_sealed(source, epoch);
	TippyLogPart *part = linitial(parts);
	TippyEntryWriter entry;

	if (!log.whole)
		tippy_entry_damaged("the copy was given up");
	parts = list_delete_first(parts);
	tippy_entry_init(&entry, append_frame);
	tippy_part_finish(&entry, &writer, part, commit, writer.last + 1, GetCurrentTimestamp(), parts);
	close_sealed(source, &log);
	return parts;
}

bool
tippy_sealed_has_decision(TippyNodeId source, uint64 id)
{
	TippySealedLog log = open_sealed(source, tippy_map()->nodes[source].epoch);
	TippyEntryReader reader;
	bool found = false;

	if (!log.whole || log.last < tippy_map()->nodes[source].end)
		tippy_entry_damaged("the copy was given up");

	tippy_log_begin_read(&reader.log, source,
						 readable_from(source, tippy_repl_read(&tippy_repl_state()->sources[source].applied)));
	while (!found && reader.log.position < log.last)
	{
		tippy_entry_next(&reader);
		while (!found && tippy_entry_has_more(&reader))
		{
			StringInfoData body;

			CHECK_FOR_INTERRUPTS();
			found =
				tippy_entry_read(&reader, &body, false) == TIPPY_OP_DECISION && (uint64) pq_getmsgint64(&body) == id;
			if (body.data != NULL)
				pfree(body.data);
		}
	}
	tippy_log_end_read(&reader.log);
	close_sealed(source, &log);
	return found;
}

int64
tippy_source_lease_end(TippyNodeId source, bool *heard)
{
	TippyReplState *state = tippy_repl_state();
	int64 end;

	SpinLockAcquire(&state->mutex);
	end = state->sources[source].lease_end;
	SpinLockRelease(&state->mutex);
	*heard = end != 0;
	return Max(end, state->earlier_leases_end);
}

bool
tippy_source_apply_all(TippyNodeId source_id, uint64 tenure, XLogRecPtr last, int64 deadline)
{
	TippyReplState *state = tippy_repl_state();
	TippySource *source = &state->sources[source_id];
	uint64 inherited = pg_atomic_read_u64(&state->inherited);
	TippySource now;

	for (;;)
	{
		bool in_tenure = tippy_map()->nodes[source_id].tenure == tenure;

		SpinLockAcquire(&state->mutex);
		if (in_tenure && source->received == last)
			source->acknowledged = Max(source->acknowledged, last);
		now = *source;
		SpinLockRelease(&state->mutex);

		if (now.state != TIPPY_COPY_WHOLE && now.state != TIPPY_COPY_OWN)
			return false;
		if (now.applied == last)
			break;
		if (tippy_now_ms() >= deadline)
			return false;
		tippy_repl_wake(&source->apply_latch);
		tippy_nap(RECHECK_MS, TIPPY_WAIT_IDLE);
	}

	/* Apply does not wait for its commits, and could not repeat them once the rows are another node's. */
	XLogFlush(now.committed_at);
	while (inherited < now.committed_by &&
		   !pg_atomic_compare_exchange_u64(&state->inherited, &inherited, now.committed_by))
		;
	return true;
}

void
tippy_source_give_up(TippyNodeId source)
{
	TippyLogControl control;

	tippy_source_lock(source);
	if (tippy_log_read_control(source, &control))
		tippy_source_discard(source, &control, TIPPY_COPY_VOID);
	tippy_source_unlock(source);
}

/* The copy is void until all else is durable.  An apply worker that has yet to exit makes this fail. */
void
tippy_source_follow_own(TippyNodeId source, const TippyLogControl *log, XLogRecPtr position)
{
	TippyLogControl control = *log;

	tippy_source_lock(source);
	tippy_source_discard(source, &control, TIPPY_COPY_VOID);
	(void) tippy_source_origin(source, &position);

	tippy_log_create(&writer, source, position);
	tippy_log_close(&writer);
	control.state = TIPPY_COPY_OWN;
	control.snapshot = position;
	tippy_log_write_control(source, &control);
	tippy_source_unlock(source);
}

XLogRecPtr
tippy_follower_own_position(TippyNodeId id)
{
	TippyReplState *state = tippy_repl_state();
	TippyFollower follower;

	SpinLockAcquire(&state->mutex);
	follower = state->followers[id];
	SpinLockRelease(&state->mutex);
	return follower.connected && follower.own_only ? follower.applied : InvalidXLogRecPtr;
}

void
tippy_source_expect_repair(TippyNodeId source, XLogRecPtr position)
{
	TippyLogControl control;

	tippy_source_lock(source);
	if (tippy_log_read_control(source, &control))
	{
		control.repaired = position;
		tippy_log_write_control(source, &control);
	}
	tippy_source_unlock(source);
}

XLogRecPtr
tippy_outgoing_await(bool acknowledged, int64 deadline, XLogRecPtr *birth)
{
	TippyReplState *state = tippy_repl_state();
	XLogRecPtr flushed = GetFlushRecPtr(NULL);

	tippy_repl_wake(&state->decoder_latch);
	for (;;)
	{
		XLogRecPtr last;
		bool done;

		SpinLockAcquire(&state->mutex);
		*birth = state->birth;
		last = state->last;
		done =
			!XLogRecPtrIsInvalid(*birth) && state->decoded >= flushed && (!acknowledged || state->acknowledged >= last);
		SpinLockRelease(&state->mutex);

		if (done)
			return last;
		if (tippy_now_ms() >= deadline)
			return InvalidXLogRecPtr;
		tippy_nap(RECHECK_MS, TIPPY_WAIT_IDLE);
	}
}
