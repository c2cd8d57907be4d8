/*
 * failover.h
 *	  Pass a failed node's shards to another, and back.  docs/failover.md has the protocol.
 */
#ifndef TIPPY_FAILOVER_H
#define TIPPY_FAILOVER_H

extern void tippy_failover_init(void);

#endif /* TIPPY_FAILOVER_H */
