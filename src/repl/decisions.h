/*
 * decisions.h
 *	  The distributed commits that are decided, and may not be finished everywhere.
 */
#ifndef TIPPY_REPL_DECISIONS_H
#define TIPPY_REPL_DECISIONS_H

#include "nodes/pg_list.h"
#include "utils/snapshot.h"

#include "cluster/cluster.h"

typedef struct TippyDecision
{
	uint64 id;
	TippyNodeSet writers;
} TippyDecision;

/* A commit's id ends in its coordinator's. */
#define TippyDecisionCoordinator(id) ((TippyNodeId) ((id) % TIPPY_MAX_NODES))

/* A prepared transaction whose name begins so, and goes on with the id in hexadecimal, is a part of one. */
#define TIPPY_GID_PREFIX "tippy:"

/* The relation tippy.decisions, or InvalidOid once the extension is dropped. */
extern Oid tippy_decisions_table(void);

/* Make the commit of this transaction the decision, and have it wait for the followers. */
extern void tippy_decision_make(uint64 id, TippyNodeSet writers);

/* Keep a copy of another node's. */
extern void tippy_decision_store(const TippyDecision *decision);

/* A list of TippyDecision; without a snapshot, those that are committed now. */
extern List *tippy_decisions_read(Snapshot snapshot);

/* Remove those that are in the list, and those of some coordinators. */
extern void tippy_decisions_remove(List *decisions, TippyNodeSet coordinators);

#endif /* TIPPY_REPL_DECISIONS_H */
