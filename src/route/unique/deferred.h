/*
 * deferred.h
 *	  Deferrable unique and exclusion constraints across nodes.
 */
#ifndef TIPPY_DEFERRED_H
#define TIPPY_DEFERRED_H

#include "route/unique/probe.h"

/* Call after the routing hooks are installed, for these must enclose them. */
extern void tippy_deferred_init(void);

/* Look for rivals of a run's keys, and check those that may have one when their time comes. */
extern void tippy_deferred_add(TippyKeyRun *run);

#endif /* TIPPY_DEFERRED_H */
