/*
 * stream.c
 *	  Stream the log to one follower, through a libpq pipeline.
 *
 *		from		to			when
 *		down		connecting	the pause after a failure is over
 *		connecting	greeting	libpq has connected
 *		greeting	live		the follower holds a part of this log
 *		greeting	building	it does not, or its place in the log is gone
 *		building	live		the snapshot's last frame has been sent
 *		any			down		anything fails; the reason is logged
 */
#include "postgres.h"

#include "access/xlog.h"
#include "catalog/pg_type.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/memutils.h"
#include "utils/timestamp.h"

#include "cluster/monotonic.h"
#include "cluster/standing.h"
#include "common/wire.h"
#include "repl/protocol.h"
#include "repl/repl.h"
#include "repl/stream.h"

#define STATEMENT "tippy_receive"

/* A message is closed once it has reached this size. */
#define MESSAGE_SIZE (256 * 1024)

/*
 * Each message costs the follower a sync.  So the window is only as large as
 * the distance needs, and commits that find it full share the next message.
 */
#define MIN_WINDOW 2
#define MS_PER_MESSAGE 2

/*
 * What nobody waits for is saved up this long: frames for a follower that is not
 * synchronous, an announcement without frames, and a question about progress.
 */
#define SAVE_UP_MS 10
#define IDLE_ASK_MS 100

#define MIN_RETRY_MS 20
#define MAX_RETRY_MS 1000
#define MAX_BUILD_RETRY_MS 10000
#define MIN_ASK_MS 2
#define HEARTBEAT_MS 2000
#define HEARTBEATS_PER_LEASE 4
#define SPARE_HEARTBEATS_PER_LEASE 2 /* no read needs the lease of a follower that is not synchronous */

/* An answer or a connection is given up after this long; a follower that is just slow, much later. */
#define SILENT_TIMEOUT_MS 10000
#define SLOW_TIMEOUT_MS 300000

static const char *
follower_name(const TippyStream *stream)
{
	return NameStr(tippy_map()->nodes[stream->id].name);
}

/* Is the time up?  If not, the sender will wake when it is. */
static bool
is_due(TippyRound *round, TimestampTz since, int ms)
{
	TimestampTz due = TimestampTzPlusMilliseconds(since, (int64) ms);

	if (due > round->now)
		round->wake_at = Min(round->wake_at, due);
	return due <= round->now;
}

void
tippy_stream_close(TippyStream *stream)
{
	if (stream->build != NULL)
		tippy_build_end(stream->build);
	tippy_log_end_read(&stream->reader);
	PQfinish(stream->connection);

	stream->build = NULL;
	stream->connection = NULL;
	stream->phase = TIPPY_STREAM_DOWN;
	stream->events = 0;
}

/* A reason is logged once, however often it comes back in a row. */
static void
fail(TippyStream *stream, TippyRound *round, const char *reason)
{
	char *problem = pchomp(reason);
	bool builds = stream->phase == TIPPY_STREAM_BUILDING ||
				  (stream->phase == TIPPY_STREAM_LIVE && stream->copy_state != TIPPY_COPY_WHOLE);

	if (stream->last_problem == NULL || strcmp(stream->last_problem, problem) != 0)
	{
		ereport(LOG, (errcode(ERRCODE_CONNECTION_FAILURE),
					  errmsg("could not replicate to node \"%s\": %s", follower_name(stream), problem)));
		if (stream->last_problem != NULL)
			pfree(stream->last_problem);
		stream->last_problem = MemoryContextStrdup(TopMemoryContext, problem);
	}

	tippy_stream_close(stream);
	stream->tried = true;
	stream->retry_ms = Min(Max(2 * stream->retry_ms, MIN_RETRY_MS), builds ? MAX_BUILD_RETRY_MS : MAX_RETRY_MS);
	stream->retry_at = TimestampTzPlusMilliseconds(round->now, (int64) stream->retry_ms);
	round->wake_at = Min(round->wake_at, stream->retry_at);
}

static void
connection_failed(TippyStream *stream, TippyRound *round)
{
	fail(stream, round, PQerrorMessage(stream->connection));
}

/* Returns true if libpq has nothing left to send. */
static bool
flush(TippyStream *stream, TippyRound *round)
{
	int result = PQflush(stream->connection);

	stream->events = WL_SOCKET_READABLE | (result > 0 ? WL_SOCKET_WRITEABLE : 0);
	if (result < 0)
		connection_failed(stream, round);
	return result == 0;
}

static void
send_message(TippyStream *stream, TippyRound *round, StringInfo message)
{
	const char *value = message->data;
	int binary = 1;

	if (stream->sent == stream->answered)
		stream->heard_at = round->now;
	stream->sent_ms[stream->sent++ % TIPPY_MAX_WINDOW] = tippy_now_ms();
	stream->sent_at = round->now;
	if (!PQsendQueryPrepared(stream->connection, STATEMENT, 1, &value, &message->len, &binary, binary) ||
		!PQpipelineSync(stream->connection))
		connection_failed(stream, round);
}

static void
greet(TippyStream *stream, TippyRound *round)
{
	const TippyMap *map = tippy_map();
	Oid bytea_type = BYTEAOID;
	StringInfoData hello;

	initStringInfo(&hello);
	pq_sendbyte(&hello, TIPPY_MESSAGE_HELLO);
	pq_sendbyte(&hello, TIPPY_PROTOCOL_VERSION);
	pq_sendbyte(&hello, map->self);
	tippy_wire_put_string(&hello, NameStr(map->nodes[map->self].name));
	tippy_wire_put_string(&hello, NameStr(map->nodes[stream->id].name));
	pq_sendint64(&hello, stream->epoch);
	pq_sendint64(&hello, GetSystemIdentifier());
	pq_sendint64(&hello, stream->birth);
	pq_sendint64(&hello, GetFlushRecPtr(NULL));

	stream->phase = TIPPY_STREAM_GREETING;
	stream->sent = stream->answered = stream->last_data = 0;
	stream->announced = InvalidXLogRecPtr;
	if (PQsetnonblocking(stream->connection, 1) != 0 || !PQenterPipelineMode(stream->connection) ||
		!PQsendPrepare(stream->connection, STATEMENT, "SELECT tippy.receive($1)", 1, &bytea_type))
		connection_failed(stream, round);
	else
		send_message(stream, round, &hello);
}

static void
start_connecting(TippyStream *stream, TippyRound *round)
{
	stream->connection = tippy_connect_start(tippy_map()->nodes[stream->id].address, round->database, "replication");
	stream->phase = TIPPY_STREAM_CONNECTING;
	stream->events = WL_SOCKET_WRITEABLE;
	stream->heard_at = round->now;
	stream->epoch = round->epoch;
	stream->birth = round->birth;
	if (PQstatus(stream->connection) == CONNECTION_BAD)
		connection_failed(stream, round);
}

static void
keep_connecting(TippyStream *stream, TippyRound *round)
{
	PostgresPollingStatusType status = PQconnectPoll(stream->connection);

	if (status == PGRES_POLLING_FAILED)
		connection_failed(stream, round);
	else if (status == PGRES_POLLING_OK)
		greet(stream, round);
	else
		stream->events = status == PGRES_POLLING_READING ? WL_SOCKET_READABLE : WL_SOCKET_WRITEABLE;
}

static void
go_live(TippyStream *stream, XLogRecPtr position)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	tippy_log_begin_read(&stream->reader, TIPPY_OUTGOING, position);
	stream->phase = TIPPY_STREAM_LIVE;
	MemoryContextSwitchTo(caller);
}

static void
start_build(TippyStream *stream, TippyRound *round)
{
	TippyReplState *state = tippy_repl_state();
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

	stream->phase = TIPPY_STREAM_BUILDING;
	stream->copy_state = TIPPY_COPY_VOID;
	stream->received = stream->applied = InvalidXLogRecPtr;

	/* The log must be kept from before the snapshot is taken. */
	SpinLockAcquire(&state->mutex);
	state->needed = InvalidXLogRecPtr;
	state->followers[stream->id].building = true;
	state->followers[stream->id].builds++;
	SpinLockRelease(&state->mutex);

	stream->build = tippy_build_start(stream->id);
	MemoryContextSwitchTo(caller);
	if (stream->build == NULL)
		fail(stream, round, "no worker is free to build its copy");
	else
		ereport(LOG, (errmsg("building a new copy on node \"%s\"", follower_name(stream))));
}

/* Resigning holds for an epoch, so the answer must be to this one's hello. */
static void
resign(const TippyRound *round)
{
	if (tippy_map()->nodes[tippy_map()->self].epoch == round->epoch && tippy_fenced())
		tippy_cluster_resign();
}

/*
 * Go on from the answer to hello.  If this node was restored from a backup, its
 * WAL can have grown past the follower's position with other commits, so that
 * must be an entry's.  What has been trimmed away cannot be checked.
 */
static void
begin_streaming(TippyStream *stream, TippyRound *round)
{
	XLogRecPtr received = stream->received;
	bool builds = stream->must_build || stream->copy_state == TIPPY_COPY_VOID || stream->snapshot < stream->valid_from;
	const char *obstacle = NULL;

	if (builds && !round->may_build)
		obstacle = "no copy is built while shards change hands";
	else if (builds)
		start_build(stream, round);
	else if (received > round->decoded && received <= GetFlushRecPtr(NULL))
		obstacle = "the log has not yet come as far as its snapshot";
	else if (tippy_log_has_entry(TIPPY_OUTGOING, received, round->last, true))
		go_live(stream, received);
	else
	{
		obstacle = "it holds commits that this node has lost, as by a restore from a backup";
		resign(round);
	}

	if (obstacle != NULL)
	{
		stream->received = stream->applied = InvalidXLogRecPtr;
		fail(stream, round, obstacle);
	}
}

static void
handle_answer(TippyStream *stream, TippyRound *round, StringInfo answer)
{
	XLogRecPtr applied_before = stream->applied;
	XLogRecPtr received_before = stream->received;
	int64 sent_ms = stream->sent_ms[stream->answered++ % TIPPY_MAX_WINDOW];

	stream->heard_at = round->now;
	stream->took_data |= stream->answered <= stream->last_data;
	stream->copy_state = pq_getmsgbyte(answer);
	stream->received = pq_getmsgint64(answer);
	stream->applied = pq_getmsgint64(answer);
	stream->snapshot = pq_getmsgint64(answer);
	stream->lease_ms = (int) pq_getmsgint(answer, 4);
	stream->regressed |= stream->received < received_before;

	/* An old copy of the follower's files may be from before this node gained shards. */
	if (stream->received < received_before && stream->phase == TIPPY_STREAM_GREETING && round->tenure > 0)
		stream->valid_from = GetFlushRecPtr(NULL);
	if (stream->applied != applied_before)
		stream->ask_ms = Max(stream->ask_ms / 2, MIN_ASK_MS);

	if (stream->phase == TIPPY_STREAM_GREETING)
	{
		long round_trip = TimestampDifferenceMilliseconds(stream->sent_at, round->now);

		stream->window = Min(MIN_WINDOW + round_trip / MS_PER_MESSAGE, TIPPY_MAX_WINDOW);
		stream->ask_ms = MIN_ASK_MS;
		begin_streaming(stream, round);
	}
	else if (stream->copy_state == TIPPY_COPY_VOID)
		fail(stream, round, "it has given up its copy; its log says why");
	else if (stream->copy_state == TIPPY_COPY_WHOLE && stream->last_problem != NULL)
	{
		ereport(LOG, (errmsg("replicating to node \"%s\" again", follower_name(stream))));
		pfree(stream->last_problem);
		stream->last_problem = NULL;
		stream->retry_ms = 0;
	}

	/* A tenth of the lease is for clocks that drift. */
	stream->tried = true;
	if (stream->phase != TIPPY_STREAM_DOWN)
		stream->lease_end = sent_ms + stream->lease_ms - stream->lease_ms / 10;
}

static void
handle_result(TippyStream *stream, TippyRound *round, PGresult *result)
{
	ExecStatusType status = PQresultStatus(result);

	if (status == PGRES_TUPLES_OK && PQntuples(result) == 1 && PQgetlength(result, 0, 0) == TIPPY_ANSWER_SIZE)
	{
		StringInfoData answer = {.data = PQgetvalue(result, 0, 0), .len = TIPPY_ANSWER_SIZE};

		handle_answer(stream, round, &answer);
	}
	else if (status != PGRES_COMMAND_OK && status != PGRES_PIPELINE_SYNC)
	{
		const char *code = PQresultErrorField(result, PG_DIAG_SQLSTATE);

		if (code != NULL && strcmp(code, TIPPY_SQLSTATE_LOST_COMMITS) == 0)
			resign(round);
		fail(stream, round, status == PGRES_FATAL_ERROR ? PQresultErrorMessage(result) : "its answer is malformed");
	}
}

static void
read_answers(TippyStream *stream, TippyRound *round)
{
	PGresult *result;

	while (stream->connection != NULL && (result = tippy_standing_result(stream->connection)) != NULL)
	{
		handle_result(stream, round, result);
		PQclear(result);
	}
}

/* Take in what has arrived, and notice what has not. */
void
tippy_stream_receive(TippyStream *stream, TippyRound *round, bool socket_ready)
{
	if (stream->phase != TIPPY_STREAM_DOWN && (stream->epoch != round->epoch || stream->birth != round->birth))
		tippy_stream_close(stream);

	if (stream->phase == TIPPY_STREAM_DOWN)
	{
		if (round->log_is_ready && is_due(round, stream->retry_at, 0))
			start_connecting(stream, round);
	}
	else if (stream->phase == TIPPY_STREAM_CONNECTING)
	{
		if (socket_ready)
			keep_connecting(stream, round);
	}
	else if (socket_ready && !PQconsumeInput(stream->connection))
		connection_failed(stream, round);
	else
		read_answers(stream, round);

	if (stream->phase == TIPPY_STREAM_CONNECTING ?
			is_due(round, stream->heard_at, SILENT_TIMEOUT_MS) :
			stream->phase != TIPPY_STREAM_DOWN && stream->sent > stream->answered &&
				is_due(round, stream->heard_at,
					   tippy_node_is_silent(MyDatabaseId, stream->id) ? SILENT_TIMEOUT_MS : SLOW_TIMEOUT_MS))
		fail(stream, round, "it does not answer");
}

/* Returns false if there is no frame now; the stream may have failed. */
static bool
append_frame(TippyStream *stream, TippyRound *round, StringInfo message)
{
	TippyFrame frame;

	if (stream->phase == TIPPY_STREAM_BUILDING)
	{
		TippyBuildResult result = tippy_build_next(stream->build, &frame);

		if (result == TIPPY_BUILD_FAILED)
			fail(stream, round, "the builder of its copy has given up");
		if (result != TIPPY_BUILD_FRAME)
			return false;
	}
	else if (stream->reader.position >= round->last)
		return false;
	else if (!tippy_log_read(&stream->reader, &frame))
	{
		stream->must_build = true;
		fail(stream, round, stream->reader.problem);
		return false;
	}

	appendBinaryStringInfo(message, frame.bytes, (int) TippyFrameSize(&frame));

	if (stream->phase == TIPPY_STREAM_BUILDING && (frame.flags & TIPPY_FRAME_LAST))
	{
		tippy_build_end(stream->build);
		stream->build = NULL;
		stream->must_build = false;
		go_live(stream, frame.position);
	}
	return true;
}

static bool
is_in_hurry(const TippyStream *stream, const TippyRound *round)
{
	return round->hurried || stream->copy_state != TIPPY_COPY_WHOLE || !XLogRecPtrIsInvalid(stream->proof);
}

static bool
saves_up_frames(const TippyStream *stream, TippyRound *round)
{
	return stream->phase == TIPPY_STREAM_LIVE && stream->reader.position < round->last && !stream->is_behind &&
		   !(round->synchronous & TIPPY_NODE_BIT(stream->id)) && !is_in_hurry(stream, round) &&
		   !is_due(round, stream->sent_at, SAVE_UP_MS);
}

/* Is it time for a message without frames?  It announces, asks for progress, or renews the lease. */
static bool
has_news(TippyStream *stream, TippyRound *round)
{
	XLogRecPtr appliable = Min(round->acknowledged, stream->reader.position);
	bool hurry = is_in_hurry(stream, round);
	int heartbeats =
		(round->synchronous & TIPPY_NODE_BIT(stream->id)) ? HEARTBEATS_PER_LEASE : SPARE_HEARTBEATS_PER_LEASE;

	if (stream->phase != TIPPY_STREAM_LIVE)
		return false;
	if (stream->announced < appliable)
		return is_due(round, stream->sent_at, hurry ? MIN_ASK_MS : SAVE_UP_MS);
	if (is_due(round, stream->sent_at, Min(HEARTBEAT_MS, stream->lease_ms / heartbeats)))
		return true;
	if (stream->sent > stream->answered || stream->applied >= stream->reader.position ||
		!is_due(round, stream->heard_at, hurry ? stream->ask_ms : Max(stream->ask_ms, IDLE_ASK_MS)))
		return false;

	stream->ask_ms = Min(stream->ask_ms + stream->ask_ms / 2, HEARTBEAT_MS / 8);
	return true;
}

/* Send as much as the window and the socket take. */
void
tippy_stream_send(TippyStream *stream, TippyRound *round)
{
	TippyReplState *state = tippy_repl_state();
	StringInfoData message;

	if (round->progress_wanted)
		stream->ask_ms = MIN_ASK_MS;

	initStringInfo(&message);
	while (stream->phase >= TIPPY_STREAM_GREETING && flush(stream, round) && stream->phase != TIPPY_STREAM_GREETING &&
		   stream->sent - stream->answered < stream->window && !saves_up_frames(stream, round))
	{
		int empty;

		resetStringInfo(&message);
		pq_sendbyte(&message, TIPPY_MESSAGE_DATA);
		pq_sendint64(&message, round->tenure);
		pq_sendint64(&message, round->acknowledged);
		pq_sendint64(&message, round->needed);
		empty = message.len;
		while (message.len < MESSAGE_SIZE && append_frame(stream, round, &message))
			;
		if (stream->phase == TIPPY_STREAM_DOWN || (message.len == empty && !has_news(stream, round)))
			break;

		if (message.len > empty)
			stream->last_data = stream->sent + 1;
		stream->announced = round->acknowledged;
		stream->is_behind = message.len >= MESSAGE_SIZE;
		send_message(stream, round, &message);

		SpinLockAcquire(&state->mutex);
		state->followers[stream->id].sent_bytes += message.len - empty;
		SpinLockRelease(&state->mutex);

		/* Give the other followers their turn. */
		if (stream->is_behind)
		{
			if (stream->phase != TIPPY_STREAM_DOWN && flush(stream, round))
				round->wake_at = round->now;
			break;
		}
	}

	/* While libpq writes, it also reads, and the socket will not tell of that again. */
	if (stream->phase >= TIPPY_STREAM_GREETING && stream->sent > stream->answered && !PQisBusy(stream->connection))
		round->wake_at = round->now;
}
