/*
 * arbiter.h
 *	  Ask nodes which of their rows a proposed row of an upsert conflicts with.
 */
#ifndef TIPPY_ARBITER_H
#define TIPPY_ARBITER_H

#include "nodes/execnodes.h"

#include "cluster/cluster.h"

#define TIPPY_NO_ROW_LOCK (-1)

/* A table that an upsert writes. */
typedef struct TippyArbiters
{
	ResultRelInfo *target;
	List *indexes; /* OIDs */
	List *forms;   /* a TippyKeyForm for each */
	int lock;	   /* the LockTupleMode that DO UPDATE takes, or TIPPY_NO_ROW_LOCK */
} TippyArbiters;

typedef enum TippyArbitration
{
	TIPPY_CLEAR,
	TIPPY_PENDING, /* it depends on a running transaction */
	TIPPY_CONFLICT
} TippyArbitration;

/* One row's keys, and what is known of them. */
typedef struct TippyQuestion
{
	const TippyArbiters *arbiters;
	StringInfoData message;
	TippyNodeSet nodes; /* those that may hold a rival */
	bool homed;

	/* The keys' counters, and their sum before the question was last asked. */
	List *counters;
	uint32 count;

	TippyArbitration verdict;
	Oid index;			   /* for a conflict */
	ItemPointerData rival; /* a far TID unless it is here */
} TippyQuestion;

typedef enum TippyManner
{
	TIPPY_PEEK,		/* do not wait */
	TIPPY_LOOK,		/* wait for pending rows, and lock a rival for DO UPDATE */
	TIPPY_CHALLENGE /* the row is on trial: wait only for the trials that must give way to it */
} TippyManner;

extern void tippy_arbiter_init(void);

/* These live in the executor state. */
extern TippyArbiters *tippy_arbiters(ResultRelInfo *target, EState *estate, OnConflictAction action);

extern TippyQuestion *tippy_question(const TippyArbiters *arbiters, TupleTableSlot *row);

/* Set the verdicts, in one round trip.  "holder" is the node that would store the rows. */
extern void tippy_questions_ask(List *questions, TippyManner manner, TippyNodeSet nodes, TippyNodeId holder);

/* Has no writer on another node looked for these keys here since the question was asked? */
extern bool tippy_question_is_uncontested(const TippyQuestion *question);

/* Make that false for all questions with these keys. */
extern void tippy_question_contest(const TippyQuestion *question);

#endif /* TIPPY_ARBITER_H */
