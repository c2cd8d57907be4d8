/*
 * repl.h
 *	  What replication offers to the layers above it.
 */
#ifndef TIPPY_REPL_H
#define TIPPY_REPL_H

#include "utils/relcache.h"

extern void tippy_repl_init(void);

/* Is this a permanent tippy table in a database that is a member of a cluster? */
extern bool tippy_is_shared_table(Relation rel);

/*
 * Note that this transaction changes a primary row.  Its commit, or its COMMIT
 * PREPARED, then waits for the synchronous followers, and so do its readers.
 */
extern void tippy_repl_note_write(void);

/* Wait until every commit that is visible now has been acknowledged. */
extern void tippy_repl_wait_visible(void);

/* Wait until every live follower has applied all that was committed before the call. */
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
 */
extern void tippy_repl_mark_schema_change(void);
extern int64 tippy_repl_schema_version(void);
extern void tippy_repl_set_schema_version(int64 version);

#endif /* TIPPY_REPL_H */
