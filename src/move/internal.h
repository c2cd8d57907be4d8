/*
 * internal.h
 *	  What the files of this directory share.
 *
 *	commands.c	backends: record what an operator asks for, and wait for it
 *	mover.c	a worker on each node, which runs all of the following
 *	plan.c		chooses the next span to move
 *	weights.c	measures shards and nodes
 *	phases.c	takes a span through the phases of a move
 *	rows.c		moves its rows
 *	leave.c		finds a node empty, and removes it
 *
 * All that must outlast a crash is in etcd, or is a row.  Each step reads a copy
 * of the records and changes them by compare-and-swap, so it can be repeated.
 */
#ifndef TIPPY_MOVE_INTERNAL_H
#define TIPPY_MOVE_INTERNAL_H

#include "cluster/database.h"
#include "cluster/spans.h"
#include "move/move.h"

/* Under this and its name, a mover says how far it is: {bytes, rows_moved, bytes_moved, waiting_for}. */
#define TIPPY_PROGRESS_PREFIX "progress/"

typedef struct TippyWeight
{
	uint64 bytes;
	uint64 largest; /* shard */
} TippyWeight;

static inline bool
tippy_has_duty(const TippyRecords *records, TippyNodeId node, TippyDuty duty)
{
	return (records->duties[duty] & TIPPY_NODE_BIT(node)) != 0;
}

/* commands.c */
extern void tippy_move_commands_init(void);

/* mover.c */
extern TippyNodeId tippy_remover(const TippyRecords *records);
extern void tippy_mover_begin(void);
extern void tippy_mover_commit(void);
extern void tippy_mover_write(TippyEtcdTxn *txn);
extern void tippy_progress_expect(uint64 bytes);
extern void tippy_progress_add(uint64 rows, uint64 bytes);
extern void tippy_progress_wait(const char *what);

/* plan.c; each returns true if it has changed the records */
extern TippyNodeSet tippy_fit_nodes(const TippyRecords *records);
extern bool tippy_plan_drain(TippyRecords *records, TippyNodeId node);
extern bool tippy_plan_rebalance(TippyRecords *records);
extern bool tippy_plan_redirect(TippyRecords *records, bool *again);

/* weights.c */
extern void tippy_weights_init(void);
extern TippyWeight tippy_weigh_here(const TippyRecords *records, TippyNodeId holder);
extern void tippy_weigh(TippyNodeSet nodes, TippyWeight *weights);
extern TippyShard *tippy_span_shards(const TippyRecords *records, const TippySpan *span, int *count);
extern void tippy_carve_shard(const TippyShard *shard, uint64 size);
extern TippyShard *tippy_carved_shards(const TippyRecords *records, TippyNodeId holder, int *count);

/* phases.c */
extern void tippy_phases_init(void);
extern bool tippy_await_transactions(TippyNodeSet nodes, int64 roster, bool thorough);
extern uint64 tippy_near_future(const TippyRecords *records);
extern bool tippy_advance_move(TippyRecords *records, TippySpan span);
extern bool tippy_still_hosts(const TippyRecords *before, TippyNodeId holder);

/* rows.c */
extern void tippy_rows_init(void);
extern bool tippy_move_rows(const TippyRecords *records, const TippySpan *span, bool *patient);

/* leave.c */
extern void tippy_leave_init(void);
extern bool tippy_confirm_empty(TippyRecords *records, TippyNodeId node);
extern bool tippy_advance_removal(TippyRecords *records, TippyNodeId node);

#endif /* TIPPY_MOVE_INTERNAL_H */
