/*
 * failover.pml
 *	  One primary's log, from its first commit until an heir has its shards.
 *
 * Each d_step is one thing that a node does at once, and its comment names the
 * function that does it.  Nothing forces a step to be taken, so a node that has
 * crashed, frozen or been cut off is one that takes no steps for a while, and a
 * lost message is a step that was not taken.
 *
 * All copies are prefixes of the primary's log, so a log is just its length.
 * -DWITHOUT=FENCE removes one fence.
 */
#include "common.pml"

#ifndef FOLLOWERS
#define FOLLOWERS 2
#endif
#ifndef WRITES
#define WRITES 2
#endif
#ifndef READS
#define READS 1
#endif
#ifndef SEALS
#define SEALS 2
#endif

mtype = {
	SET_SWAP,		/* the synchronous set is changed by a compare-and-swap */
	DISTRUST,		/* leaving that set ends the trust */
	CATCH_UP,		/* trust needs all that was committed before commits waited */
	REVISION,		/* a report counts only under the revision that it was made under */
	TRUST,			/* only a trusted follower seals */
	SEAL_SWAP,		/* the seal is a compare-and-swap */
	EPOCH,			/* a sealed follower refuses the primary */
	PEER_SEAL,		/* the heir seals a follower before it counts on its length */
	LEASE,			/* a read needs a lease from every synchronous follower */
	LEASE_WAIT,		/* the heir lets its last lease run out */
	PROMOTION_SWAP, /* only the latest heir takes the shards */
	GATE,			/* a read waits until what it saw is acknowledged */
	COMMIT_TENURE,	/* a commit looks at the epoch after its wait, */
	LEASE_TENURE,	/* and a read after its wait for the lease, */
	GATE_TENURE		/* and after that at the gate */
};

#define SERVING 0
#define SEALED 1
#define DEPOSED 2

/* The record logs/NAME in etcd.  Epochs count from 0. */
byte phase, epoch, synchronous, trusted;

/* The primary's copy of it.  Instead of a revision it has whether that is still etcd's. */
byte map_phase, map_synchronous;
bool map_is_current = true;

/* The primary. */
byte last, acknowledged, awaited_from, report;

/* The followers.  An answer may arrive at any later time, so the primary may know anything up to "answered". */
byte received[FOLLOWERS], answered[FOLLOWERS], sealed_at[FOLLOWERS];

/*
 * Whose lease is running.  The primary counts from its sending, so its idea of a
 * lease ends no later.  Once the read needs none they all end, which saves states.
 */
byte leases;

/* The read.  READS is 0 or 1: one is enough, since reads do not affect each other. */
#define IDLE 0
#define HAS_SNAPSHOT 1
#define HAS_LEASE 2
#define RETURNED 3
byte reader = (READS > 0 -> IDLE : RETURNED), seen, leased_by;
bool is_stale;

/* What the checks remember: the last commit that a client was told of, and what the heir went on from. */
byte told, end, holders;

hidden byte no_lost_write, no_undone_read, no_stale_read, one_history, copies_agree;
hidden byte each, slowest;

/* tippy_records_put_log().  What the sender has found under the old revision can no longer be recorded. */
inline put_log()
{
	trusted = (fenced(DISTRUST) -> trusted & synchronous : trusted);
	map_is_current = false;
	report = (fenced(REVISION) -> 0 : report);
	awaited_from = 0
}

/*
 * is_acknowledged().  A deposed record has no synchronous set either, whence the
 * three fences of tenure.  The code also tests the phase here, and so refuses more.
 */
#define is_acknowledged(position) (acknowledged >= position || map_synchronous == 0)
#define in_tenure(fence) (map_phase == SERVING || !fenced(fence))

active proctype primary()
{
	do
	/* A commit becomes visible.  It may have passed its last check long ago. */
	:: d_step { last < WRITES -> last++ }

	/* The agent brings the map up to date, and report_copies() starts anew. */
	:: d_step {
		!map_is_current ->
		map_phase = phase;
		map_synchronous = synchronous;
		map_is_current = true;
		awaited_from = (phase == SERVING -> last : 0)
	}

	/* acknowledge() */
	:: d_step {
		map_phase == SERVING && acknowledged < last ->
		slowest = last;
		for (each : 0 .. FOLLOWERS - 1) {
			slowest = (has(map_synchronous, each) && answered[each] < slowest -> answered[each] : slowest)
		}
		acknowledged = (slowest > acknowledged -> acknowledged + 1 : acknowledged)
	}

	/* The agent records the sender's report. */
	:: d_step {
		map_phase == SERVING && map_is_current && (report & ~trusted) != 0 ->
		trusted = trusted | report;
		put_log()
	}

	/* await_acknowledgement() */
	:: d_step {
		told < last && is_acknowledged(told + 1) && in_tenure(COMMIT_TENURE) ->
		told++;
		require(one_history, phase != DEPOSED || told <= end)
	}
	od
}

inline return_rows()
{
	require(no_stale_read, !is_stale);
	require(no_undone_read, phase != DEPOSED || seen <= end);
	reader = RETURNED
}

active proctype read()
{
	do
	/* enter(), and the snapshot.  An heir that has the shards may have committed at once. */
	:: d_step {
		reader == IDLE && map_phase == SERVING ->
		seen = last;
		is_stale = phase == DEPOSED;
		leased_by = leases;
		reader = HAS_SNAPSHOT
	}

	/* wait_for_lease(): each lease must have been running at some time since. */
	:: d_step {
		reader == HAS_SNAPSHOT && ((map_synchronous & ~leased_by) == 0 || !fenced(LEASE)) && in_tenure(LEASE_TENURE) ->
		leased_by = 0;
		leases = 0;
		reader = HAS_LEASE
	}

	/* pass_gate(), with no commits pending, and through tippy_wait_for_commits() */
	:: d_step { reader == HAS_LEASE && (acknowledged >= seen || !fenced(GATE)) -> return_rows() }
	:: d_step { reader == HAS_LEASE && is_acknowledged(seen) && in_tenure(GATE_TENURE) -> return_rows() }
	od
}

#define me (_pid - 2)
#define next(n) ((me + n) % FOLLOWERS)

/* tippy_receive(), of a message with one entry or none.  The follower's own map may be too old to refuse it. */
#define takes_data (sealed_at[me] == 0 || !fenced(EPOCH))
inline answer()
{
	answered[me] = received[me];
	leases = (reader < HAS_LEASE -> leases | member(me) : 0);
	leased_by = (reader == HAS_SNAPSHOT -> leased_by | member(me) : 0);
	require(copies_agree, !has(holders, me) || received[me] == end)
}

/* open_sealed() */
#define is_open (my_epoch != 0 && sealed_at[me] == my_epoch)
#define admits(peer) (is_open && sealed_at[peer] <= my_epoch)

/* advance() and fetch_from(), which go on until the two are level or the peer is left out. */
inline confer(peer)
{
	sealed_at[peer] = (fenced(PEER_SEAL) -> my_epoch : sealed_at[peer]);
	if
	:: received[peer] > received[me] -> received[me]++; level = 0
	:: received[peer] < received[me] -> received[peer]++
	:: else -> level = level | member(peer)
	fi;
	require(copies_agree, !has(holders, peer) || received[peer] == end)
}

active [FOLLOWERS] proctype follower()
{
	byte my_epoch;	  /* in which it is the heir, as far as it knows */
	byte level;		  /* the peers that have said that they have as much as it has */
	bool was_trusted; /* what an old map may say */

	do
	/* tippy_place_synchronous(), by anyone and for any reason, as often as they like */
	:: d_step {
		phase == SERVING || !fenced(SET_SWAP) ->
		phase = SERVING;
		synchronous = synchronous ^ member(me);
		put_log()
	}

	/* The primary's is_trusted() for this follower */
	:: d_step {
		map_phase == SERVING && map_is_current && has(map_synchronous & ~report, me) &&
			(answered[me] >= awaited_from || !fenced(CATCH_UP)) ->
		report = report | member(me)
	}

	:: d_step { takes_data && received[me] < last -> received[me]++; answer() }
	:: d_step { takes_data -> answer() }
	:: d_step { has(leases, me) -> leases = leases & ~member(me) }

	/* A swap succeeds only from a current map, so old ones matter only without it. */
	:: d_step { !fenced(SEAL_SWAP) && has(trusted, me) -> was_trusted = true }

	/* edit_seal().  The primary, or the earlier heir, may be suspected at any time. */
	:: d_step {
		phase != DEPOSED && epoch < SEALS && (my_epoch == 0 || my_epoch != epoch) &&
			(has((fenced(TRUST) -> trusted : synchronous), me) || was_trusted) ->
		phase = SEALED;
		epoch++;
		my_epoch = epoch;
		level = 0;
		put_log()
	}

	/* tippy_promote() */
	:: d_step { my_epoch > sealed_at[me] -> sealed_at[me] = my_epoch }
	:: d_step { admits(next(1)) -> confer(next(1)) }
#if FOLLOWERS > 2
	:: d_step { admits(next(2)) -> confer(next(2)) }
#endif

	/* edit_promotion() */
	:: d_step {
		is_open && (!has(leases, me) || !fenced(LEASE_WAIT)) &&
			((phase == SEALED && epoch == my_epoch) || !fenced(PROMOTION_SWAP)) ->
		require(one_history, holders == 0);
		end = received[me];
		holders = level | member(me);
		require(no_lost_write, told <= end);
		require(no_undone_read, reader != RETURNED || seen <= end);
		for (each : 0 .. FOLLOWERS - 1) {
			require(copies_agree, !has(holders, each) || received[each] == end)
		}
		phase = DEPOSED;
		synchronous = 0;
		my_epoch = 0;
		level = 0;
		put_log()
	}
	od
}
