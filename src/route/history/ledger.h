/*
 * ledger.h
 *	  Enter each commit in the history, with what a reader needs to place it.
 */
#ifndef TIPPY_LEDGER_H
#define TIPPY_LEDGER_H

#include "route/history/history.h"

extern void tippy_ledger_init(void);

/* Every reply ends with what its node has seen.  "take" notes that and cuts it off. */
extern void tippy_ledger_put_trailer(StringInfo reply);
extern void tippy_ledger_take_trailer(StringInfo reply);

/* Raise "marks" to those of what this session may have seen on other nodes. */
extern void tippy_ledger_heard(TippyMarks *marks);

/* The same, with what it may have seen on this one. */
extern void tippy_ledger_seen(TippyMarks *marks);

/* Note the marks in a message, as what this session may have seen. */
extern void tippy_ledger_hear(StringInfo marks);

/* Wait for the parts here of which it may have seen something, unless they are overdue. */
extern void tippy_ledger_catch_up(void);

/*
 * A commit on several nodes.  The coordinator calls "begin", and each participant
 * "join" with what that put in the request, before it prepares.  When all have, the
 * coordinator calls "decide", and commits.
 */
extern void tippy_ledger_begin(TippyCommitId id, TippyNodeSet nodes, StringInfo request);
extern void tippy_ledger_join(StringInfo request);
extern void tippy_ledger_decide(void);

/* A comment to end COMMIT PREPARED with, which tells the participant of the last decision. */
extern const char *tippy_ledger_decision(void);

/* Make sure that the history has the parts that were prepared before a restart. */
extern void tippy_ledger_recover(void);

extern bool tippy_ledger_in_progress(TippyCommitId id);

#endif /* TIPPY_LEDGER_H */
