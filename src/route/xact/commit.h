/*
 * commit.h
 *	  Commit a transaction on all the nodes where it wrote.
 */
#ifndef TIPPY_COMMIT_H
#define TIPPY_COMMIT_H

extern void tippy_coordinator_init(void);

/* Commit a far transaction together with the request; see tippy_call_start(). */
#define TIPPY_THEN_COMMIT "COMMIT"

#endif /* TIPPY_COMMIT_H */
