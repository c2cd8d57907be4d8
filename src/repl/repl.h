/*
 * repl.h
 *	  What replication offers to the layers above it.
 */
#ifndef TIPPY_REPL_H
#define TIPPY_REPL_H

#include "executor/execdesc.h"
#include "utils/relcache.h"

extern void tippy_repl_init(void);

/*
 * Every check that keeps a deposed or outdated node from answering asks this,
 * so that a build without them can show that the tests would notice.
 */
#ifdef TIPPY_NO_FENCING
#define tippy_fenced() false
#else
#define tippy_fenced() true
#endif

/* Is this a permanent tippy table in a database that is a member of a cluster? */
extern bool tippy_is_shared_table(Relation rel);

/*
 * Note that this transaction changes a primary row.  Its commit, or its COMMIT
 * PREPARED, then waits for the synchronous followers, and so do its readers.
 */
extern void tippy_repl_note_write(Relation rel);

/*
 * For code that runs after a commit has released its locks, and must not act
 * before that commit is acknowledged.
 * Never raises.  Returns false if the wait was abandoned: the client has been
 * told 08007, and the session ends at its next check for interrupts.
 */
extern bool tippy_repl_wait_commit(void);

/* After PREPARE TRANSACTION of a part: wait until it is acknowledged, or raise 40001. */
extern void tippy_repl_wait_prepared(void);

/*
 * In a transaction that has called tippy_cluster_wait_open(): raise 40001 unless
 * this node still serves the shards that it did then.  For a statement that
 * "reads", also wait for proof that no other node has taken them over unseen.
 * The executor does this for each statement.
 */
extern void tippy_repl_check_lease(bool reads);

/* Wait until this node has joined, and is known not to be an old copy of itself; or raise. */
extern void tippy_repl_wait_vouched(void);

/*
 * For a transaction that works for another node.  The second is in place of
 * tippy_cluster_wait_open(), and raises 40001 unless this node has the tenure
 * that the caller's map shows, and so the shards that the caller expects of it.
 */
extern void tippy_repl_work_for_peer(void);
extern void tippy_repl_expect_tenure(uint64 tenure);

/*
 * The executor holds a statement's results until what it saw is acknowledged.
 * This hook exempts a statement that reads none of this node's rows.
 */
extern bool (*tippy_repl_runs_elsewhere)(const QueryDesc *query);

/* Called when a statement has raised 40P01.  It may raise another error in its place. */
extern void (*tippy_repl_deadlock_hook)(void);

/* Wait until every commit that is visible now has been acknowledged; or every decision and COMMIT PREPARED. */
extern void tippy_repl_wait_visible(void);
extern void tippy_repl_wait_distributed(void);

/*
 * Wait until every live follower has applied all that was committed before the
 * call.  Copies that are being built are passed over.  While a table is
 * admitted, a follower that seems dead is waited for like any other.
 */
extern void tippy_repl_wait_applied(long timeout_ms);

/*
 * Schema changes.  The caller holds ShareRowExclusiveLock on the table, which
 * fences writers.  Between these two calls apply passes that fence, so that the
 * logs can drain; "dismiss" waits until it has left.  An abort dismisses too.
 */
extern void tippy_repl_admit_apply(Oid relid);
extern void tippy_repl_dismiss_apply(Oid relid);

/*
 * Count this transaction as the next version of the schema and put a marker in
 * the log.  A follower applies nothing past the marker until it has committed
 * that version itself.  A joining node takes its version from a member.
 *
 * Call it after every statement that changes the schema; a transaction counts
 * once.  A follower that was not drained rebuilds its copy at the marker.
 */
extern void tippy_repl_mark_schema_change(void);
extern int64 tippy_repl_schema_version(void);
extern void tippy_repl_set_schema_version(int64 version);

/*
 * At commit, replace the followers' copies of this node's rows of a table with
 * the rows as they are then.  The caller has fenced the table's writers.  This
 * happens by itself for a table that is changed after it was written to.
 */
extern void tippy_repl_resend_table(Oid relid);

#endif /* TIPPY_REPL_H */
