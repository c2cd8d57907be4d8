/*
 * connection.c
 *	  One of the peer worker's libpq connections.
 */
#include "postgres.h"

#include "catalog/pg_type_d.h"
#include "libpq/pqformat.h"
#include "storage/latch.h"
#include "utils/timestamp.h"

#include "peer/connection.h"
#include "peer/pool.h"
#include "peer/reply.h"

#define BINARY_FORMAT 1
#define BLOATING_SIZE (8 * 1024 * 1024)

/* A cancel that arrives between two commands is ignored, so it is repeated, ever more slowly. */
#define FIRST_CANCEL_PAUSE_MS 20
#define LAST_CANCEL_PAUSE_MS 1000

/*
 * Beyond what every connection to a peer has, the session must let go of its locks
 * soon after this node has gone.  A batch without BEGIN is READ COMMITTED.
 */
#define SESSION_SETUP \
	"SELECT pg_catalog.set_config(name, value, false) FROM (VALUES " \
	"('client_connection_check_interval', '1s'), ('default_transaction_isolation', 'read committed'), " \
	"('tcp_keepalives_idle', '5'), ('tcp_keepalives_interval', '2'), ('tcp_keepalives_count', '5')) s (name, value)"

TimestampTz tippy_peer_now;

void
tippy_connection_set_state(TippyConnection *connection, TippyConnectionState state)
{
	connection->state = state;
	connection->state_since = tippy_peer_now;
}

/* The first reason is the one that explains the others. */
void
tippy_connection_fail(TippyConnection *connection, const char *why)
{
	if (!connection->failure)
		connection->failure = pchomp(why);
}

static void
fail_in_libpq(TippyConnection *connection)
{
	tippy_connection_fail(connection, PQerrorMessage(connection->libpq));
}

static void
fail_with_result(TippyConnection *connection, const PGresult *result)
{
	const char *message = PQresultErrorField(result, PG_DIAG_MESSAGE_PRIMARY);

	tippy_connection_fail(connection, message ? message : PQresultErrorMessage(result));
}

static bool
is_fatal(const PGresult *result)
{
	const char *severity = PQresultErrorField(result, PG_DIAG_SEVERITY_NONLOCALIZED);

	/* An error without a severity is libpq's own. */
	return !severity || strcmp(severity, "FATAL") == 0 || strcmp(severity, "PANIC") == 0;
}

/* Does what the peer is saying now answer a batch that somebody waits for? */
static bool
is_awaited(const TippyConnection *connection)
{
	return connection->replies && connection->nbatches > 0 && connection->nchores == 0;
}

/* An error that arrives between batches comes here too. */
static void
receive_notice(void *argument, const PGresult *result)
{
	TippyConnection *connection = argument;

	if (is_fatal(result))
		fail_with_result(connection, result);
	else if (is_awaited(connection))
		tippy_reply_put_report(connection->replies, TIPPY_REPLY_NOTICE, result);
}

TippyConnection *
tippy_connection_open(TippyNodeId node, const char *address)
{
	TippyConnection *connection = palloc0(sizeof(TippyConnection));

	connection->node = node;
	strlcpy(connection->address, address, sizeof(connection->address));
	tippy_connection_set_state(connection, TIPPY_CONNECTION_OPENING);
	connection->last_heard = tippy_peer_now;
	connection->must_write = true;
	connection->libpq = tippy_connect_start(address, tippy_peer_database, "link");
	if (PQstatus(connection->libpq) == CONNECTION_BAD)
		fail_in_libpq(connection);
	else
		PQsetNoticeReceiver(connection->libpq, receive_notice, connection);
	return connection;
}

void
tippy_connection_close(TippyConnection *connection)
{
	if (connection->cancel)
		tippy_cancel_free(connection->cancel);
	if (connection->failure)
		pfree(connection->failure);
	PQfinish(connection->libpq);
	pfree(connection);
}

uint32
tippy_connection_events(const TippyConnection *connection)
{
	if (connection->failure || connection->paused)
		return 0;
	if (connection->state == TIPPY_CONNECTION_OPENING)
		return connection->must_write ? WL_SOCKET_WRITEABLE : WL_SOCKET_READABLE;
	return WL_SOCKET_READABLE | (connection->must_write ? WL_SOCKET_WRITEABLE : 0);
}

static void
flush(TippyConnection *connection)
{
	int unfinished = PQflush(connection->libpq);

	connection->must_write = unfinished > 0;
	if (unfinished < 0)
		fail_in_libpq(connection);
}

/* The length is -1 if there is no argument. */
static void
send_command(TippyConnection *connection, const char *sql, const char *argument, int length)
{
	static const Oid type = BYTEAOID;
	static const int format = BINARY_FORMAT;

	connection->bloated |= length > BLOATING_SIZE;
	if (!connection->failure &&
		!PQsendQueryParams(connection->libpq, sql, length >= 0, &type, &argument, &length, &format, BINARY_FORMAT))
		fail_in_libpq(connection);
}

/* A batch that lacks a command gets no Sync, which might commit the rest. */
static void
end_batch(TippyConnection *connection)
{
	if (connection->failure)
		return;
	connection->nbatches++;
	if (PQpipelineSync(connection->libpq))
		flush(connection);
	else
		fail_in_libpq(connection);
}

void
tippy_connection_send(TippyConnection *connection, StringInfo commands)
{
	while (commands->cursor < commands->len)
	{
		const char *sql = pq_getmsgbytes(commands, (int) pq_getmsgint(commands, 4));
		int length = (int) pq_getmsgint(commands, 4);

		send_command(connection, sql, pq_getmsgbytes(commands, Max(length, 0)), length);
	}
	end_batch(connection);
}

/* The next borrower does not wait for a chore: its batches follow in the pipeline. */
static void
send_chore(TippyConnection *connection, const char *sql)
{
	Assert(connection->nbatches == 0);
	send_command(connection, sql, NULL, -1);
	end_batch(connection);
	connection->nchores = connection->nbatches;
}

static void
continue_opening(TippyConnection *connection)
{
	PostgresPollingStatusType status = PQconnectPoll(connection->libpq);

	connection->must_write = status == PGRES_POLLING_WRITING;
	if (status == PGRES_POLLING_READING || status == PGRES_POLLING_WRITING)
		return;
	if (status != PGRES_POLLING_OK || PQsetnonblocking(connection->libpq, true) != 0 ||
		!PQenterPipelineMode(connection->libpq))
	{
		fail_in_libpq(connection);
		return;
	}
	tippy_connection_set_state(connection, TIPPY_CONNECTION_IDLE);
	send_chore(connection, SESSION_SETUP);
}

/* Returns whether the result ends one of the borrower's batches. */
static bool
take_result(TippyConnection *connection, const PGresult *result)
{
	bool awaited = is_awaited(connection);

	switch (PQresultStatus(result))
	{
		case PGRES_SINGLE_TUPLE:
			connection->bloated |= PQresultMemorySize(result) > (size_t) BLOATING_SIZE;
			if (awaited && !tippy_reply_put_row(connection->replies, result))
				tippy_connection_fail(connection, "The node sent a value of about 1 GB, which is too large.");
			return false;

		case PGRES_TUPLES_OK:
			if (PQntuples(result) > 0)
				elog(ERROR, "libpq did not return rows one at a time");
			return false;

		case PGRES_COMMAND_OK:
		case PGRES_EMPTY_QUERY:
		case PGRES_PIPELINE_ABORTED:
			return false;

		case PGRES_FATAL_ERROR:
			/* After a failed chore the session's state is unknown. */
			if (is_fatal(result) || connection->nchores > 0)
				fail_with_result(connection, result);
			else if (awaited)
				tippy_reply_put_report(connection->replies, TIPPY_REPLY_ERROR, result);
			return false;

		case PGRES_PIPELINE_SYNC:
			connection->nbatches--;
			if (connection->nchores > 0)
				connection->nchores--;
			if (awaited)
				tippy_reply_put_end(connection->replies);
			return awaited;

		default:
			tippy_connection_fail(connection, "The node began a COPY, which a link cannot carry.");
			return false;
	}
}

/* Is a result, or the gap between two commands' results, ready to be taken? */
static bool
has_result(TippyConnection *connection)
{
	/* This takes effect only as a command's turn begins, before libpq parses its answer. */
	(void) PQsetSingleRowMode(connection->libpq);
	return !PQisBusy(connection->libpq) && connection->nbatches > 0;
}

/*
 * The socket is read only when libpq has nothing left to parse, and only once,
 * so that what the borrower has no room for stays with the peer.
 */
static int
read_results(TippyConnection *connection)
{
	int nended = 0;

	while (!connection->failure && !(connection->replies && connection->replies->len >= TIPPY_REPLY_BUFFER_SIZE))
	{
		if (PQstatus(connection->libpq) == CONNECTION_BAD)
			fail_in_libpq(connection);
		else if (has_result(connection))
		{
			PGresult *result = PQgetResult(connection->libpq);

			if (result && take_result(connection, result))
				nended++;
			PQclear(result);
		}
		else if (connection->readable)
		{
			connection->readable = false;
			if (!PQconsumeInput(connection->libpq))
				fail_in_libpq(connection);
			else if (connection->must_write)
				flush(connection);
		}
		else
			break;
	}
	return nended;
}

static void
continue_draining(TippyConnection *connection)
{
	if (connection->nbatches > 0)
	{
		tippy_connection_cancel(connection);
		return;
	}
	tippy_connection_stop_cancelling(connection);
	if (connection->cancel)
		return;
	if (PQtransactionStatus(connection->libpq) != PQTRANS_IDLE)
		send_chore(connection, "ROLLBACK");
	tippy_connection_set_state(connection, TIPPY_CONNECTION_IDLE);
}

int
tippy_connection_advance(TippyConnection *connection)
{
	int nended = 0;

	if (connection->cancel && tippy_cancel_is_done(connection->cancel))
	{
		tippy_cancel_free(connection->cancel);
		connection->cancel = NULL;
		connection->cancel_time = TimestampTzPlusMilliseconds(tippy_peer_now, connection->cancel_pause_ms);
	}
	if (connection->failure || connection->paused)
		return 0;
	if (connection->readable)
		connection->last_heard = tippy_peer_now;

	if (connection->state == TIPPY_CONNECTION_OPENING)
	{
		if (connection->readable || connection->writable)
			continue_opening(connection);
		connection->readable = false;
	}
	else
	{
		if (connection->writable)
			flush(connection);
		if (connection->readable || connection->nbatches > 0)
			nended = read_results(connection);
		if (connection->state == TIPPY_CONNECTION_DRAINING && !connection->failure)
			continue_draining(connection);
	}
	connection->writable = false;
	return nended;
}

void
tippy_connection_cancel(TippyConnection *connection)
{
	if (connection->cancel_pause_ms == 0)
	{
		connection->cancel_pause_ms = FIRST_CANCEL_PAUSE_MS;
		if (!connection->cancel)
			connection->cancel_time = tippy_peer_now;
	}

	/* A chore must not be hit: the last borrower's transaction would stay open. */
	if (connection->cancel || connection->failure || connection->nchores > 0 || connection->nbatches == 0 ||
		tippy_peer_now < connection->cancel_time)
		return;

	connection->cancel = tippy_cancel_start(connection->libpq);
	connection->cancel_time = tippy_peer_now;
	connection->cancel_pause_ms = Min(connection->cancel_pause_ms * 2, LAST_CANCEL_PAUSE_MS);
	if (!connection->cancel)
		tippy_connection_fail(connection, "There was no memory or thread with which to cancel a command.");
}

void
tippy_connection_stop_cancelling(TippyConnection *connection)
{
	connection->cancel_pause_ms = 0;
}
