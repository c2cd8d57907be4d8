/*
 * memnode.h
 *	  Keep the store on a memory node, if tippy.memory_node names one.
 */
#ifndef TIPPY_MEMNODE_H
#define TIPPY_MEMNODE_H

/* Its shared memory must start before the store's, so call it first. */
extern void tippy_memnode_init(void);

#endif /* TIPPY_MEMNODE_H */
