/*
 * hooks.h
 *	  How a higher layer puts the engine on another machine.
 */
#ifndef TIPPY_STORE_HOOKS_H
#define TIPPY_STORE_HOOKS_H

#include "store/engine.h"

/* These start out as tippy_engine_recover() and tippy_engine_open(). */
extern bool (*tippy_engine_recover_hook)(const TippyEngineOptions *options, bool may_create, uint64_t backup_start,
										 TippyEngineBuffer *state, TippyEngineError *error);
extern TippyEngine *(*tippy_engine_open_hook)(const TippyEngineOptions *options, TippyEngineError *error);

/* Called before values are put.  Raises if there is no room for them. */
extern void (*tippy_store_put_hook)(void);

/* Whether this process goes on waiting instead of raising this error. */
extern bool tippy_waits_out(const TippyEngineError *error);

#endif /* TIPPY_STORE_HOOKS_H */
