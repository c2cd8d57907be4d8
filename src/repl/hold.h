/*
 * hold.h
 *	  Stop commits on shared tables for a moment.
 */
#ifndef TIPPY_REPL_HOLD_H
#define TIPPY_REPL_HOLD_H

/* Wait for the commits that are about to show, and hold up others until this transaction ends. */
extern void tippy_repl_hold_commits(void);

/* Have this transaction's commit obey such a hold, though it may have written no shared table here. */
extern void tippy_repl_obey_hold(void);

#endif /* TIPPY_REPL_HOLD_H */
