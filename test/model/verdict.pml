/*
 * verdict.pml
 *	  One commit on two nodes, both of which may be failed over at any time.
 *
 * The coordinator has two followers, so that a second heir can follow the first,
 * and the participant has one.  All are trusted; failover.pml shows how they come
 * to be.  The conventions are the same as there.
 */
#include "common.pml"

#define FOLLOWERS 2
#define SEALS 3

mtype = {
	PART_WAIT,		/* the coordinator decides only once the part is acknowledged */
	DECISION_WAIT,	/* the part commits only once the decision is acknowledged */
	VERDICT_WAIT,	/* and likewise a verdict */
	GATE_TENURE,	/* that wait looks at the epoch afterwards */
	RECORDED_END,	/* an heir gives verdicts only once the log's end is recorded */
	HOLDERS,		/* whoever is not level with that end counts no longer */
	FINAL_END,		/* and the heir fetches nothing from it afterwards */
	FORGET_WAIT		/* a decision is kept until the part's commit is acknowledged */
};

#define SERVING 0
#define SEALED 1
#define DEPOSED 2

/* Of a part, a transaction or a verdict.  A log's entries for a part come in this order. */
#define NONE 0
#define PREPARED 1
#define COMMIT 2
#define ABORT 3

/* The coordinator's record, and whether its own map says that it is deposed. */
byte phase, epoch, caught_up = 3;
bool has_end, knows_deposed;

/* Its transaction, and who has the decision. */
byte decision;
bool received[FOLLOWERS], answered[FOLLOWERS], is_forgotten;
byte sealed_at[FOLLOWERS];

/* The participant, its follower, and what that one has said it has. */
byte part_phase, part, part_copy, part_answered;

/* The verdicts that have been sent.  Each may arrive at any later time, at the participant or its heir. */
byte verdicts;

/* What became of the transaction, by the first evidence that no failover can undo. */
byte outcome;

hidden byte all_or_nothing;

inline settle(evidence)
{
	require(all_or_nothing, outcome == NONE || outcome == evidence);
	outcome = evidence
}

inline send(verdict)
{
	verdicts = verdicts | member(verdict)
}

#define is_acknowledged (answered[0] && answered[1])

/* verdict_on(), by a node whose log has the decision or not */
#define verdict_by(has_decision) ((has_decision) && !is_forgotten -> COMMIT : ABORT)

active proctype coordinator()
{
	do
	/* prepare(), then the local commit; or an error or a crash before that */
	:: d_step { decision == NONE && (part_answered != NONE || !fenced(PART_WAIT)) -> decision = COMMIT }
	:: d_step { decision == NONE -> decision = ABORT }

	/* second_phase(), and the answer to the client */
	:: d_step { decision == COMMIT && is_acknowledged -> settle(COMMIT) }
	:: d_step { decision == COMMIT && (is_acknowledged || !fenced(DECISION_WAIT)) -> send(COMMIT) }
	:: d_step { decision == ABORT -> send(ABORT) }

	/* verdict_on(), for anyone whose map still names this node.  Once deposed it has no followers to wait for. */
	:: d_step { phase == DEPOSED -> knows_deposed = true }
	:: d_step {
		decision == COMMIT && (knows_deposed -> !fenced(GATE_TENURE) : is_acknowledged || !fenced(VERDICT_WAIT)) ->
		send(verdict_by(true))
	}

	/* forget_decisions() with serve_prepared(), on the coordinator and on all copies at once */
	:: d_step {
		decision == COMMIT &&
			(part_phase == DEPOSED || (part > PREPARED && (part_answered == part || !fenced(FORGET_WAIT)))) ->
		is_forgotten = true
	}
	od
}

inline take(entry)
{
	part_copy = entry;
	part_answered = entry
}

active proctype participant()
{
	do
	/* PREPARE TRANSACTION, then COMMIT PREPARED or resolve_part(); it may be deposed, and not know */
	:: d_step { part == NONE -> part = PREPARED }
	:: d_step { part == PREPARED && has(verdicts, COMMIT) -> part = COMMIT }
	:: d_step { part == PREPARED && has(verdicts, ABORT) -> part = ABORT }

	/* Its follower takes an entry and answers, or seals the log. */
	:: d_step { part_phase == SERVING && part_copy == NONE && part != NONE -> take(PREPARED) }
	:: d_step { part_phase == SERVING && part_copy == PREPARED && part > PREPARED -> take(part); settle(part) }
	:: d_step { part_phase == SERVING -> part_phase = SEALED }

	/* finish_parts(), and the promotion */
	:: d_step { part_phase == SEALED && part_copy == PREPARED && has(verdicts, COMMIT) -> part_copy = COMMIT }
	:: d_step { part_phase == SEALED && part_copy == PREPARED && has(verdicts, ABORT) -> part_copy = ABORT }
	:: d_step {
		part_phase == SEALED && part_copy != PREPARED ->
		part_phase = DEPOSED;
		settle((part_copy == COMMIT -> COMMIT : ABORT))
	}
	od
}

#define me (_pid - 2)
#define peer (1 - me)
#define is_open (my_epoch != 0 && sealed_at[me] == my_epoch)
#define is_heir (is_open && phase == SEALED && epoch == my_epoch)

active [FOLLOWERS] proctype follower()
{
	byte my_epoch;
	bool is_level;	/* with the peer */
	bool may_judge; /* its map has shown it as the heir, with an end */

	do
	/* tippy_receive() */
	:: d_step { sealed_at[me] == 0 && decision == COMMIT -> received[me] = true; answered[me] = true }

	/* edit_seal() */
	:: d_step {
		phase != DEPOSED && epoch < SEALS && (my_epoch == 0 || my_epoch != epoch) && has(caught_up, me) ->
		phase = SEALED;
		epoch++;
		my_epoch = epoch;
		is_level = false;
		may_judge = false
	}

	/* level() */
	:: d_step { my_epoch > sealed_at[me] -> sealed_at[me] = my_epoch }
	:: d_step {
		is_open && (has(caught_up, peer) || !fenced(FINAL_END)) && sealed_at[peer] <= my_epoch &&
			!(phase == DEPOSED && epoch == my_epoch) ->
		sealed_at[peer] = my_epoch;
		received[me] = received[me] || received[peer];
		received[peer] = received[me];
		is_level = true
	}

	/* edit_end() */
	:: d_step {
		is_heir && !has_end ->
		has_end = true;
		caught_up = (is_level || !fenced(HOLDERS) -> caught_up : member(me))
	}

	/* verdict_on() */
	:: d_step { is_heir && (has_end || !fenced(RECORDED_END)) -> may_judge = true }
	:: d_step { is_open && may_judge -> send(verdict_by(received[me])) }

	/* edit_promotion().  The coordinator's own rows are in the entry that has the decision. */
	:: d_step {
		is_heir ->
		phase = DEPOSED;
		may_judge = true;
		settle((received[me] -> COMMIT : ABORT))
	}
	od
}
