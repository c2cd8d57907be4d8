/*
 * replay.h
 *	  Carry out the entries of an incoming log.  For the apply worker.
 */
#ifndef TIPPY_REPL_REPLAY_H
#define TIPPY_REPL_REPLAY_H

#include "repl/state.h"

extern void tippy_replay_init(void);

/* Read on from the batch's position, with a buffer in the current context.  "end" is for after an abort. */
extern void tippy_replay_begin(void);
extern void tippy_replay_end(void);

/* Add the next entry to the batch.  Returns false, having done nothing, if it is not acknowledged. */
extern bool tippy_replay_entry(const TippySource *now);

/* Remove all of the source's rows, in transactions of their own. */
extern void tippy_replay_clear(void);

#endif /* TIPPY_REPL_REPLAY_H */
