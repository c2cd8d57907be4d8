/*
 * prober.c
 *	  The worker that measures the round trip to each peer and notices silence.
 *
 * It is a process of its own so that neither etcd nor a peer can hold up the
 * other's business.  It keeps one connection to each peer and never blocks on
 * one.  Now and then a probe asks whether the far database is the member that we
 * mean.  While the answer is yes, those in between only knock, with a bare sync,
 * which costs the far side little.
 *
 * A distance is the least of the recent round trips, since load only ever adds
 * to them.  Silence counts only time during which this process was listening.
 */
#include "postgres.h"

#include "fmgr.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/latch.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "cluster/launcher.h"
#include "cluster/monotonic.h"
#include "cluster/settings.h"
#include "cluster/standing.h"
#include "common/worker.h"

#define PROBES_PER_TIMEOUT 4
#define LONGEST_INTERVAL_MS 1000
#define INTERVALS_PER_QUESTION 4

/* For a peer that this node would succeed, since silence begins only with a probe. */
#define HEIR_PROBES_PER_INTERVAL 3

#define SAMPLES 32
#define FIRST_SAMPLES 5 /* taken in quick succession, before a distance is given */
#define FIRST_INTERVAL_MS 5

#define FIRST_RETRY_MS 10
#define LAST_RETRY_MS 200

/* Connecting, with TLS and a password, takes up to this many round trips more than a probe. */
#define CONNECT_ROUND_TRIPS 8

/* A connection that has hung for this many times tippy.failure_timeout is replaced. */
#define HUNG_TIMEOUTS 3

PGDLLEXPORT void tippy_prober_main(Datum argument);
PG_FUNCTION_INFO_V1(tippy_answer_probe);

typedef enum Step
{
	STEP_UNCONNECTED,
	STEP_CONNECTING,
	STEP_ASKING,
	STEP_RESTING
} Step;

typedef struct Peer
{
	char token[TIPPY_TOKEN_LEN]; /* empty for an id that is not in use */
	char address[TIPPY_ADDRESS_LEN];
	NameData name;
	char failure[256]; /* why the last probe failed, if it did */
	bool confirmed;	   /* the present probe's answer was yes */
	bool silent;
	bool trusts_us;
	bool prepared; /* the connection has the question */
	int64 lease;   /* the last that it was seen to hold */

	PGconn *connection;
	Step step;
	int events;			   /* that the connection waits for */
	int64 began_us;		   /* when this step did */
	int64 due_us;		   /* when to connect or ask next */
	int64 question_due_us; /* until then, a knock will do */
	int64 retry_ms;

	int64 unanswered_us;
	int64 nsamples;
	int32 samples[SAMPLES];
} Peer;

static Peer peers[TIPPY_MAX_NODES];
static TippyNodeSet known; /* the peers that have a token */
static int64 started_us;

/* The far side of a probe. */
Datum
tippy_answer_probe(PG_FUNCTION_ARGS)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);
	const TippyRecords *records = tippy_records();

	PG_RETURN_BOOL(database != NULL && !database->refused && records->map.self != TIPPY_NO_NODE &&
				   !tippy_cluster_has_resigned() &&
				   strcmp(records->members[records->map.self].token, text_to_cstring(PG_GETARG_TEXT_PP(0))) == 0);
}

static int64
interval_us(void)
{
	return (int64) 1000 * Min(tippy_failure_timeout / PROBES_PER_TIMEOUT, LONGEST_INTERVAL_MS);
}

/* All peers are asked on the same ticks, so that one wake-up serves them. */
static int64
next_tick(int64 now, int64 period_us)
{
	return now + period_us - (now - started_us) % period_us;
}

static int32
distance(const Peer *peer)
{
	int32 least = PG_INT32_MAX;

	if (peer->nsamples < FIRST_SAMPLES)
		return TIPPY_NO_DISTANCE;
	for (int i = 0; i < Min(peer->nsamples, SAMPLES); i++)
		least = Min(least, peer->samples[i]);
	return least;
}

static void
enter(Peer *peer, Step step, int events)
{
	peer->step = step;
	peer->events = events;
	peer->began_us = tippy_now_us();
}

static void
retry_later(Peer *peer, const char *failure)
{
	strlcpy(peer->failure, failure, Min(strcspn(failure, "\n") + 1, sizeof(peer->failure)));
	peer->retry_ms = Min(Max(peer->retry_ms * 2, FIRST_RETRY_MS), LAST_RETRY_MS);
	peer->due_us = tippy_now_us() + peer->retry_ms * 1000;
}

static void
disconnect(Peer *peer, const char *failure)
{
	retry_later(peer, failure);
	PQfinish(peer->connection);
	peer->connection = NULL;
	peer->prepared = peer->confirmed = false;
	enter(peer, STEP_UNCONNECTED, 0);
}

static void
ignore_notice(void *argument, const PGresult *result)
{
}

static void
start_connecting(Peer *peer)
{
	peer->connection = tippy_connect_start(peer->address, NameStr(tippy_my_database->name), "prober");
	if (PQstatus(peer->connection) == CONNECTION_BAD)
		disconnect(peer, PQerrorMessage(peer->connection));
	else
	{
		PQsetNoticeReceiver(peer->connection, ignore_notice, NULL);
		enter(peer, STEP_CONNECTING, WL_SOCKET_WRITEABLE);
	}
}

static void
ask(Peer *peer)
{
	bool knocks = peer->confirmed && tippy_now_us() < peer->question_due_us;

	enter(peer, STEP_ASKING, WL_SOCKET_READABLE);
	peer->confirmed = knocks;
	if (!knocks && peer->nsamples >= FIRST_SAMPLES)
		peer->question_due_us = next_tick(peer->began_us, INTERVALS_PER_QUESTION * interval_us());
	if (!(knocks ? PQpipelineSync(peer->connection) :
				   tippy_standing_ask(peer->connection, peer->prepared, "SELECT tippy.answer_probe($1)", peer->token)))
		disconnect(peer, PQerrorMessage(peer->connection));
}

static void
continue_connecting(Peer *peer)
{
	PostgresPollingStatusType status = PQconnectPoll(peer->connection);

	if (status == PGRES_POLLING_OK)
		ask(peer);
	else if (status == PGRES_POLLING_FAILED)
		disconnect(peer, PQerrorMessage(peer->connection));
	else
		peer->events = status == PGRES_POLLING_READING ? WL_SOCKET_READABLE : WL_SOCKET_WRITEABLE;
}

static void
finish_probe(Peer *peer)
{
	int64 now = tippy_now_us();

	if (peer->confirmed)
	{
		peer->samples[peer->nsamples++ % SAMPLES] = (int32) Min(now - peer->began_us, PG_INT32_MAX);
		peer->unanswered_us = peer->retry_ms = 0;
		peer->failure[0] = '\0';
		if (peer->nsamples < FIRST_SAMPLES)
			peer->due_us = now + (int64) FIRST_INTERVAL_MS * 1000;
		else
			peer->due_us =
				next_tick(now, interval_us() / (peer->trusts_us && tippy_failover ? HEIR_PROBES_PER_INTERVAL : 1));
	}

	/* Keep listening, to notice a connection that closes. */
	enter(peer, STEP_RESTING, WL_SOCKET_READABLE);
}

static void
take_result(Peer *peer, const PGresult *result)
{
	ExecStatusType status = PQresultStatus(result);

	if (status == PGRES_PIPELINE_SYNC)
		finish_probe(peer);
	else if (status == PGRES_COMMAND_OK)
		peer->prepared = true;
	else if (status == PGRES_TUPLES_OK && PQntuples(result) == 1)
	{
		peer->confirmed = PQgetvalue(result, 0, 0)[0] == 1;
		if (!peer->confirmed)
			retry_later(peer, "the database there is not serving as that node");
	}
	else if (status != PGRES_PIPELINE_ABORTED)
	{
		/* Every such probe leaves an error in the far server's log, so send few. */
		peer->confirmed = false;
		retry_later(peer, PQresultErrorMessage(result));
		peer->due_us = tippy_now_us() + interval_us();
	}
}

static void
receive(Peer *peer)
{
	PGresult *result;

	if (!PQconsumeInput(peer->connection))
		disconnect(peer, PQerrorMessage(peer->connection));
	while (peer->step == STEP_ASKING && (result = tippy_standing_result(peer->connection)) != NULL)
	{
		take_result(peer, result);
		PQclear(result);
	}
}

static void
follow_map(void)
{
	const TippyRecords *records = tippy_records();

	foreach_node_id (id, known | records->map.members)
	{
		const TippyNode *node = &records->map.nodes[id];
		bool wanted = (records->map.members & TIPPY_NODE_BIT(id)) && id != records->map.self;
		const char *token = wanted ? records->members[id].token : "";
		Peer *peer = &peers[id];

		peer->trusts_us = wanted && (node->trusted & TIPPY_NODE_BIT(records->map.self));

		/* A new lease is a sign of life, most often of a restart. */
		if (wanted && records->members[id].lease != 0 && records->members[id].lease != peer->lease)
		{
			peer->lease = records->members[id].lease;
			peer->unanswered_us = peer->due_us = peer->retry_ms = 0;
		}
		if (strcmp(peer->token, token) == 0 && (!wanted || strcmp(peer->address, node->address) == 0))
			continue;
		PQfinish(peer->connection);
		memset(peer, 0, sizeof(*peer));
		strlcpy(peer->token, token, TIPPY_TOKEN_LEN);
		strlcpy(peer->address, node->address, TIPPY_ADDRESS_LEN);
		peer->name = node->name;
		known = token[0] != '\0' ? known | TIPPY_NODE_BIT(id) : known & ~TIPPY_NODE_BIT(id);
		tippy_my_database->distances[id] = TIPPY_NO_DISTANCE;
		peer->lease = records->members[id].lease;
	}
}

/* How long the peer may go without answering. */
static int64
patience_us(const Peer *peer)
{
	int64 timeout = (int64) tippy_failure_timeout * 1000;

	if (peer->silent || peer->step == STEP_UNCONNECTED || peer->step == STEP_RESTING)
		return timeout;
	if (distance(peer) == TIPPY_NO_DISTANCE)
		return 2 * timeout;
	return timeout + (peer->step == STEP_CONNECTING ? (int64) CONNECT_ROUND_TRIPS * distance(peer) : 0);
}

static bool
is_awaited(const Peer *peer)
{
	return peer->step != STEP_RESTING || !peer->confirmed;
}

/* Take the peer's next step if it is due.  Returns when to look again. */
static int64
drive(Peer *peer)
{
	int64 now = tippy_now_us();

	if (peer->step == STEP_UNCONNECTED && now >= peer->due_us)
		start_connecting(peer);
	else if (peer->step == STEP_RESTING && now >= peer->due_us)
		ask(peer);
	else if (peer->silent && (peer->step == STEP_CONNECTING || peer->step == STEP_ASKING) &&
			 now - peer->began_us > (int64) HUNG_TIMEOUTS * tippy_failure_timeout * 1000)
		disconnect(peer, "no answer arrived");

	if (peer->step == STEP_UNCONNECTED || peer->step == STEP_RESTING)
		return peer->due_us;
	return now + (peer->silent ? interval_us() : Max(0, patience_us(peer) - peer->unanswered_us));
}

/* Wait for traffic and handle it. */
static void
listen_until(int64 until_us)
{
	int64 began = tippy_now_us();
	int64 timeout_ms = Max(0, until_us - began + 999) / 1000;
	int64 listened;
	TippyNodeSet ready;

	foreach_node_id (id, known)
		tippy_standing_watch(id, peers[id].connection, peers[id].events);
	ready = tippy_standing_wait(timeout_ms, NULL);

	/* If we overslept, the machine was stalled, and so perhaps was the peer. */
	listened = Min(tippy_now_us() - began, timeout_ms * 1000);
	foreach_node_id (id, known)
		if (is_awaited(&peers[id]))
			peers[id].unanswered_us += listened;

	foreach_node_id (id, ready)
		if (peers[id].step == STEP_CONNECTING)
			continue_connecting(&peers[id]);
		else
			receive(&peers[id]);
}

static void
publish(void)
{
	TippyNodeSet silent = 0;
	bool news = false;

	foreach_node_id (id, known)
	{
		Peer *peer = &peers[id];
		bool was_silent = peer->silent;

		peer->silent = peer->unanswered_us >= patience_us(peer);
		if (peer->silent)
		{
			silent |= TIPPY_NODE_BIT(id);
			LWLockAcquire(tippy_cluster_lock, LW_EXCLUSIVE);
			strlcpy(tippy_my_database->silences[id], peer->failure, sizeof(tippy_my_database->silences[id]));
			LWLockRelease(tippy_cluster_lock);
		}
		if (peer->silent && !was_silent)
			ereport(LOG, (errmsg("node \"%s\" at %s does not answer", NameStr(peer->name), peer->address),
						  peer->failure[0] != '\0' ? errdetail_internal("%s", peer->failure) : 0));
		else if (was_silent && !peer->silent)
			ereport(LOG, (errmsg("node \"%s\" at %s is back", NameStr(peer->name), peer->address)));

		news |= tippy_my_database->distances[id] == TIPPY_NO_DISTANCE && distance(peer) != TIPPY_NO_DISTANCE;
		tippy_my_database->distances[id] = distance(peer);
	}

	if (pg_atomic_exchange_u64(&tippy_my_database->silent, silent) != silent)
		for (int worker = 0; worker < TIPPY_MAX_WORKERS; worker++)
			tippy_database_wake(tippy_my_database, worker);
	else if (news)
		tippy_database_wake(tippy_my_database, TIPPY_AGENT);
}

void
tippy_prober_main(Datum argument)
{
	MemoryContext context = AllocSetContextCreate(TopMemoryContext, "tippy prober", ALLOCSET_DEFAULT_SIZES);

	tippy_worker_connect(DatumGetObjectId(argument), BGWORKER_BYPASS_ALLOWCONN);
	MemoryContextSwitchTo(context);
	started_us = tippy_now_us();
	for (TippyNodeId id = 0; id < TIPPY_MAX_NODES; id++)
		tippy_my_database->distances[id] = TIPPY_NO_DISTANCE;

	for (;;)
	{
		int64 until_us = tippy_now_us() + interval_us();

		CHECK_FOR_INTERRUPTS();
		tippy_worker_reload();

		follow_map();
		publish();
		foreach_node_id (id, known)
		{
			int64 due_us = drive(&peers[id]);

			until_us = Min(until_us, due_us);
		}
		listen_until(until_us);
		MemoryContextReset(context);
	}
}
