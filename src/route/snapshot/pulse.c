/*
 * pulse.c
 *	  Ask each primary, a few times a second, what no reader should have to wait for.
 *
 * The answer to tippy.pulse():
 *
 *		int64	the moment, which keeps the clocks together
 *		int64	the earliest moment that its readers need, which trims the history
 *		int64	a position in its log that covers its commits; 0 if unknown
 *		int64	1 if it has lately had commits or readers of copies, else 0
 *		int64	for each possible node, up to when its copy of that one is fresh
 *
 * A copy that has applied the position has all that was committed when the question
 * was asked.  So freshness is measured on the asker's clock, and an idle primary's
 * copy stays fresh.  The connections are the worker's own, since links are counted
 * and may all be lent.  While no node is in use, only every few rounds ask.
 */
#include "postgres.h"

#include "fmgr.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "storage/latch.h"
#include "utils/guc.h"
#include "utils/memutils.h"

#include "cluster/launcher.h"
#include "cluster/monotonic.h"
#include "cluster/standing.h"
#include "common/worker.h"
#include "repl/progress.h"
#include "route/history/ledger.h"
#include "route/snapshot/pulse.h"
#include "route/snapshot/view.h"

#define INTERVAL_MS 250
#define ROUNDS_PER_IDLE_QUESTION 4
#define HUNG_MS 10000
#define ANSWER_SIZE ((4 + TIPPY_MAX_NODES) * (int) sizeof(int64))

/* A node that has not answered for this long no longer holds back the history. */
#define FORGET_READERS_MS 30000

#define MOST_TARGETS 16

PGDLLEXPORT void tippy_pulse_main(Datum argument);
PG_FUNCTION_INFO_V1(tippy_pulse);

/* A position that the copy has yet to reach, and how fresh it will then be. */
typedef struct Target
{
	XLogRecPtr position;
	TippyMoment asked;
} Target;

typedef struct Peer
{
	PGconn *connection;
	bool connecting;
	bool prepared;
	bool in_use;	   /* by its last answer */
	int events;		   /* 0 between questions */
	int64 began_ms;	   /* the last question or attempt to connect */
	TippyMoment asked; /* that question */

	int64 heard_ms;
	TippyMoment floor;

	Target targets[MOST_TARGETS];
	int ntargets;
	TippyMoment fresh;
} Peer;

static Peer peers[TIPPY_MAX_NODES];
static TippyNodeSet known;

Datum
tippy_pulse(PG_FUNCTION_ARGS)
{
	TippyMoment fresh[TIPPY_MAX_NODES];
	StringInfoData answer;
	XLogRecPtr position;
	TippyMoment floor;

	if (!tippy_history_is_kept() || !tippy_cluster_is_open())
		PG_RETURN_NULL();
	tippy_ledger_recover();
	position = tippy_repl_covering_position();
	floor = tippy_view_floor();
	tippy_near_get_freshness(tippy_map()->self, fresh);

	pq_begintypsend(&answer);
	pq_sendint64(&answer, tippy_moment_now());
	pq_sendint64(&answer, floor);
	pq_sendint64(&answer, position);
	pq_sendint64(&answer, tippy_near_is_in_use());
	for (TippyNodeId node = 0; node < TIPPY_MAX_NODES; node++)
		pq_sendint64(&answer, fresh[node]);
	PG_RETURN_BYTEA_P(pq_endtypsend(&answer));
}

static void
take_answer(TippyNodeId node, StringInfo answer)
{
	Peer *peer = &peers[node];
	TippyMoment fresh[TIPPY_MAX_NODES];
	XLogRecPtr position;

	tippy_moment_observe(pq_getmsgint64(answer));
	peer->floor = pq_getmsgint64(answer);
	peer->heard_ms = tippy_now_ms();
	position = pq_getmsgint64(answer);
	peer->in_use = pq_getmsgint64(answer) != 0;
	for (TippyNodeId primary = 0; primary < TIPPY_MAX_NODES; primary++)
		fresh[primary] = pq_getmsgint64(answer);
	tippy_near_set_freshness(node, fresh);

	/* Behind a copy that lags far, the last target moves. */
	if (!XLogRecPtrIsInvalid(position))
	{
		peer->ntargets = Min(peer->ntargets + 1, MOST_TARGETS);
		peer->targets[peer->ntargets - 1] = (Target){position, peer->asked};
	}
}

static void
disconnect(Peer *peer)
{
	PQfinish(peer->connection);
	peer->connection = NULL;
	peer->prepared = peer->in_use = false;
	peer->events = 0;
}

static void
ask(Peer *peer)
{
	peer->connecting = false;
	peer->events = WL_SOCKET_READABLE;
	peer->began_ms = tippy_now_ms();
	peer->asked = tippy_moment_now();
	if (!tippy_standing_ask(peer->connection, peer->prepared, "SELECT tippy.pulse()", NULL))
		disconnect(peer);
}

/* The prober reports a node that does not answer, so failures are not logged here. */
static void
advance(TippyNodeId node)
{
	Peer *peer = &peers[node];
	PGresult *result;

	if (peer->connecting)
	{
		PostgresPollingStatusType status = PQconnectPoll(peer->connection);

		peer->events = status == PGRES_POLLING_READING ? WL_SOCKET_READABLE : WL_SOCKET_WRITEABLE;
		if (status == PGRES_POLLING_OK)
			ask(peer);
		else if (status == PGRES_POLLING_FAILED)
			disconnect(peer);
		return;
	}

	if (!PQconsumeInput(peer->connection))
		disconnect(peer);
	while (peer->events != 0 && (result = tippy_standing_result(peer->connection)) != NULL)
	{
		if (PQresultStatus(result) == PGRES_PIPELINE_SYNC)
			peer->events = 0;
		else if (PQresultStatus(result) == PGRES_COMMAND_OK)
			peer->prepared = true;
		else if (PQntuples(result) == 1 && PQgetlength(result, 0, 0) == ANSWER_SIZE)
			take_answer(node, &(StringInfoData){.data = PQgetvalue(result, 0, 0), .len = ANSWER_SIZE});
		PQclear(result);
	}
}

static void
ignore_notice(void *argument, const char *message)
{
}

static void
prod(TippyNodeId node)
{
	Peer *peer = &peers[node];

	if (peer->events != 0 && tippy_now_ms() - peer->began_ms > HUNG_MS)
		disconnect(peer);
	if (peer->events != 0)
		return;
	if (peer->connection != NULL)
	{
		ask(peer);
		return;
	}

	peer->connection = tippy_connect_start(tippy_map()->nodes[node].address, NameStr(tippy_my_database->name), "pulse");
	peer->connecting = true;
	peer->events = WL_SOCKET_WRITEABLE;
	peer->began_ms = tippy_now_ms();
	PQsetNoticeProcessor(peer->connection, ignore_notice, NULL);
	if (PQstatus(peer->connection) == CONNECTION_BAD)
		disconnect(peer);
}

static bool
is_idle(void)
{
	static int64 commits_seen;
	int64 commits = tippy_history_lock(LW_SHARED)->next;

	tippy_history_unlock();
	if (commits != commits_seen)
		tippy_near_note_use();
	commits_seen = commits;

	foreach_node_id (node, known)
		if (peers[node].in_use || peers[node].connection == NULL || peers[node].ntargets > 0)
			return false;
	return !tippy_near_is_in_use();
}

static void
follow_map(void)
{
	const TippyMap *map = tippy_map();
	TippyNodeSet wanted = map->self != TIPPY_NO_NODE ? map->primaries & ~TIPPY_NODE_BIT(map->self) : 0;

	foreach_node_id (node, known ^ wanted)
	{
		disconnect(&peers[node]);
		peers[node] = (Peer){.heard_ms = tippy_now_ms()};
		tippy_near_set_freshness(node, (TippyMoment[TIPPY_MAX_NODES]){0});
	}
	known = wanted;
}

/* A copy from before a move ended may have a row twice, or lack it.  Each step of one raises the roster. */
static TippyMoment
last_move(void)
{
	static int64 roster;
	static TippyMoment moved;

	if (tippy_records()->nspans > 0 && (roster != tippy_records()->roster || tippy_rows_are_moving()))
		moved = tippy_moment_now();
	roster = tippy_records()->roster;
	return moved;
}

/* A whole copy of unknown age still serves a reader that sets no bound. */
static void
publish_freshness(void)
{
	TippyNodeId self = tippy_map()->self;
	TippyMoment fresh[TIPPY_MAX_NODES] = {0};
	TippyMoment moved = last_move();

	foreach_node_id (node, known)
	{
		Peer *peer = &peers[node];
		XLogRecPtr applied = tippy_repl_applied_position(node);
		int reached = 0;

		if (!tippy_repl_holds_copy(self, node))
		{
			peer->fresh = peer->ntargets = 0;
			continue;
		}
		for (; reached < peer->ntargets && peer->targets[reached].position <= applied; reached++)
			peer->fresh = peer->targets[reached].asked;
		peer->ntargets -= reached;
		memmove(peer->targets, peer->targets + reached, peer->ntargets * sizeof(Target));
		if (peer->fresh >= moved)
			fresh[node] = Max(peer->fresh, 1);
	}
	if (self != TIPPY_NO_NODE)
		tippy_near_set_freshness(self, fresh);
}

static void
trim_history(void)
{
	TippyMoment floor;

	tippy_history_follow_tenure();
	tippy_history_notice_ends();
	floor = tippy_view_floor();
	foreach_node_id (node, known)
		if (tippy_now_ms() - peers[node].heard_ms < FORGET_READERS_MS)
			floor = Min(floor, peers[node].floor);
	tippy_history_trim(floor);
}

/* Between questions, all that can arrive is the end of a connection. */
static void
listen_until(int64 deadline_ms)
{
	TippyNodeSet ready;

	foreach_node_id (node, known)
		tippy_standing_watch(node, peers[node].connection,
							 peers[node].events != 0 ? peers[node].events : WL_SOCKET_READABLE);
	ready = tippy_standing_wait(tippy_ms_until(deadline_ms), NULL);
	foreach_node_id (node, ready)
		advance(node);
}

void
tippy_pulse_main(Datum argument)
{
	MemoryContext round = AllocSetContextCreate(TopMemoryContext, "tippy pulse", ALLOCSET_DEFAULT_SIZES);

	tippy_worker_connect(DatumGetObjectId(argument), BGWORKER_BYPASS_ALLOWCONN);
	MemoryContextSwitchTo(round);
	tippy_history_keep();

	for (uint64 number = 0;; number++)
	{
		int64 next_round_ms = tippy_now_ms() + INTERVAL_MS;

		follow_map();
		if (!is_idle() || number % ROUNDS_PER_IDLE_QUESTION == 0)
			foreach_node_id (node, known)
				prod(node);
		do
		{
			listen_until(next_round_ms);
			CHECK_FOR_INTERRUPTS();
			publish_freshness();
			trim_history();
			MemoryContextReset(round);
		} while (tippy_ms_until(next_round_ms) > 0);

		tippy_worker_reload();
	}
}

void
tippy_pulse_init(void)
{
	tippy_cluster_register_worker("tippy pulse", "tippy_pulse_main");
}
