/*
 * internal.h
 *	  What the files of failover share.
 *
 *	steward.c		the worker that runs all of this, and decides that a node has failed
 *	transitions.c	every change of the records
 *	confer.c		calls to the nodes that hold a log
 *	promote.c		an heir takes a failed node's shards
 *	yield.c			a host hands shards on
 *	return.c		a deposed node becomes a primary again
 *	lost.c			what it had committed and its heir lacks
 *	takeover.c		tippy.take_over()
 *
 * Each duty goes by the records alone and can be repeated, so an error or a
 * crash needs no more than another round.  Deadlines are in tippy_now_ms().
 */
#ifndef TIPPY_FAILOVER_INTERNAL_H
#define TIPPY_FAILOVER_INTERNAL_H

#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "repl/handover.h"

/* steward.c.  Run a query that returns text, with one text parameter, in a transaction of its own. */
extern List *tippy_steward_query(const char *query, const char *parameter);

/* transitions.c.  Each returns false if the records do not allow it, and raises if etcd does not answer. */
typedef enum TippyGrounds
{
	TIPPY_GROUNDS_TRUSTED, /* the heir has every acknowledged commit */
	TIPPY_GROUNDS_POLICY,  /* the node's lease has ended, under on_region_loss = promote */
	TIPPY_GROUNDS_OPERATOR
} TippyGrounds;

extern bool tippy_may_seal(const TippyRecords *records, TippyNodeId node, TippyNodeId heir, TippyGrounds grounds);
extern TippyNodeId tippy_choose_heir(const TippyRecords *records, TippyNodeId node);

/* Returns the new epoch, or 0. */
extern uint64 tippy_record_seal(TippyNodeId node, TippyNodeId heir, TippyGrounds grounds);

/* For this node, as the heir in that epoch.  "holders" have the log to its end. */
extern bool tippy_record_end(TippyNodeId node, uint64 epoch, const TippySealedLog *log, TippyNodeSet holders);
extern bool tippy_record_unfit(TippyNodeId node, uint64 epoch);

/* Here they have also applied it. */
extern bool tippy_record_promotion(TippyNodeId node, uint64 epoch, const TippySealedLog *log, TippyNodeSet holders,
								   XLogRecPtr own_last);
extern bool tippy_record_handover(TippyNodeId ward, TippyNodeId taker, TippyNodeSet holders);

extern bool tippy_record_yielding(bool yielding);
extern bool tippy_record_dismissal(TippyNodeId node);

/* "last" is this node's last entry, and matters only if it is sealed. */
extern bool tippy_record_return(uint64 epoch, XLogRecPtr last);

/* confer.c */
typedef struct TippyConference
{
	TippyNodeSet nodes;
	struct TippyExchange *exchanges[TIPPY_MAX_NODES];
	StringInfoData replies[TIPPY_MAX_NODES];
} TippyConference;

/* How far a node has come with a log. */
typedef struct TippyProgress
{
	TippySealedLog log;
	bool applied; /* durably, up to the position that it was given */
} TippyProgress;

extern void tippy_confer_init(void);

/* In a transaction, call any number of nodes, each once.  "finish" returns those that have answered. */
extern void tippy_confer_call(TippyConference *conference, TippyNodeId node, const char *procedure, StringInfo request);
extern TippyNodeSet tippy_confer_finish(TippyConference *conference, int64 deadline);

/*
 * Have a node apply a source's log if it ends at "last", waiting so long.  With
 * an epoch, it first seals the log and adds the frames, which may be NULL.
 */
extern void tippy_confer_advance(TippyConference *conference, TippyNodeId node, TippyNodeId source, uint64 epoch,
								 XLogRecPtr last, int wait_ms, StringInfo frames);
extern TippyProgress tippy_confer_progress(TippyConference *conference, TippyNodeId node);

/* Ask for the next entries of a sealed log.  The reply is frames; none if it does not have them. */
extern void tippy_confer_fetch(TippyConference *conference, TippyNodeId node, TippyNodeId source, XLogRecPtr after,
							   XLogRecPtr last);

/* Those of the nodes, but for this one, that are worth calling. */
extern TippyNodeSet tippy_confer_reachable(TippyNodeSet nodes);

/* The duties.  Each returns false if it is to be tried again soon. */
extern bool tippy_promote(TippyNodeId node, uint64 epoch);
extern bool tippy_yield(void);
extern bool tippy_return(void);

/* For a sealed node that no follower can succeed: go on as before, if that is safe. */
extern void tippy_unseal(void);
extern void tippy_return_init(void);

/* lost.c */
typedef struct TippyDirtyTable
{
	char *schema;
	char *name;
	StringInfoData ids; /* as tippy_put_row_id() writes them */
} TippyDirtyTable;

/* How this node's tables may differ from what its log's end, as its heir had it, left them. */
typedef struct TippyDamage
{
	List *tables; /* of TippyDirtyTable */
	int64 rows;
	bool boundless; /* there are more than are listed */
	bool schema;
} TippyDamage;

/* In a transaction: put the unfinished parts past the end in tippy.lost_writes, once. */
extern void tippy_lost_record_parts(const TippyNode *self, XLogRecPtr last);

/* In a transaction: put the entries past the end in tippy.lost_writes, once, and take back their decisions. */
extern TippyDamage *tippy_lost_record(const TippyNode *self, XLogRecPtr last);

#endif /* TIPPY_FAILOVER_INTERNAL_H */
