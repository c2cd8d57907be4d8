/*
 * resolve.h
 *	  Finish the distributed commits that a failure left prepared.
 */
#ifndef TIPPY_RESOLVE_H
#define TIPPY_RESOLVE_H

extern void tippy_resolve_init(void);

/* Each runs transactions of its own, and passes over nodes that are away. */
extern void tippy_resolve_prepared(void);
extern void tippy_resolve_forget_decisions(void);

#endif /* TIPPY_RESOLVE_H */
