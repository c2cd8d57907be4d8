/*
 * build.h
 *	  A snapshot of this node's rows, as the frames of one entry.
 */
#ifndef TIPPY_REPL_BUILD_H
#define TIPPY_REPL_BUILD_H

#include "repl/log.h"

typedef struct TippyBuild TippyBuild;

typedef enum TippyBuildResult
{
	TIPPY_BUILD_FRAME,
	TIPPY_BUILD_WAIT, /* the caller's latch will be set */
	TIPPY_BUILD_FAILED
} TippyBuildResult;

/* Returns NULL if no worker can be had.  Allocates in the current context. */
extern TippyBuild *tippy_build_start(TippyNodeId follower);

/* Never waits.  The frame is valid until the next call. */
extern TippyBuildResult tippy_build_next(TippyBuild *build, TippyFrame *frame);

/* Stops the worker if it has not finished. */
extern void tippy_build_end(TippyBuild *build);

#endif /* TIPPY_REPL_BUILD_H */
