/*
 * ledger.h
 *	  This node's record of the transactions that commit on several nodes.
 */
#ifndef TIPPY_LEDGER_H
#define TIPPY_LEDGER_H

#include "lib/stringinfo.h"
#include "utils/snapshot.h"

#include "cluster/cluster.h"

/* A reading of the coordinator's clock, and the coordinator. */
typedef uint64 TippyCommitId;

#define TIPPY_COMMIT_COORDINATOR(id) ((TippyNodeId) ((id) % TIPPY_MAX_NODES))

/* Microseconds on a clock that never jumps, and means nothing on other nodes. */
typedef int64 TippyInstant;

extern TippyInstant tippy_instant_now(void);

extern void tippy_ledger_init(void);

/* Enter this node's part of a commit, before that part prepares or commits. */
extern void tippy_ledger_add(TippyCommitId id, TippyNodeSet nodes, TransactionId xid);

/* Note which parts have ended, and forget those that ended long ago. */
extern void tippy_ledger_tidy(void);

extern bool tippy_ledger_in_progress(TippyCommitId id);

/* Have new commits that this node coordinates wait a while, and do that waiting. */
extern void tippy_ledger_pause(int64 microseconds);
extern void tippy_ledger_obey_pause(void);

/* What one node's snapshot sees of the commits of late. */
typedef struct TippyReport TippyReport;

/* Write the report for a snapshot whose reader began "age" microseconds ago. */
extern void tippy_report_write(StringInfo out, Snapshot snapshot, int64 age);

/* Read a report that has just arrived. */
extern TippyReport *tippy_report_read(StringInfo in);

/*
 * Is it certain that the snapshots of these nodes, all taken after "start", see
 * each commit on all of them or on none?  "reports" is indexed by node.
 */
extern bool tippy_reports_agree(TippyNodeSet nodes, TippyReport *const *reports, TippyInstant start);

#endif /* TIPPY_LEDGER_H */
