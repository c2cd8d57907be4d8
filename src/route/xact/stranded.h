/*
 * stranded.h
 *	  Locks that are held for a node that has fallen silent.
 */
#ifndef TIPPY_STRANDED_H
#define TIPPY_STRANDED_H

extern void tippy_stranded_init(void);

/* For the warden: free those that can be, and fail the waits for the others. */
extern void tippy_stranded_relieve(void *unused);

#endif /* TIPPY_STRANDED_H */
