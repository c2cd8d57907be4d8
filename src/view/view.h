/*
 * view.h
 *	  Views that a background worker keeps equal to their queries.
 *
 * docs/views.md describes the design and why it is safe.
 */
#ifndef TIPPY_VIEW_VIEW_H
#define TIPPY_VIEW_VIEW_H

/* Call before the layers that send writes and schema changes to other nodes, so that each node sees its own. */
extern void tippy_views_init(void);

#endif /* TIPPY_VIEW_VIEW_H */
