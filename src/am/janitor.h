/*
 * janitor.h
 *	  The one worker that every server has from its start, for the layers above to use.
 */
#ifndef TIPPY_JANITOR_H
#define TIPPY_JANITOR_H

/* Called when the janitor starts and before each of its rounds, in a transaction that has no database. */
extern void (*tippy_janitor_hook)(void);

#endif /* TIPPY_JANITOR_H */
