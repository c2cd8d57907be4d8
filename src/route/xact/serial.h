/*
 * serial.h
 *	  Keep a SERIALIZABLE transaction to the rows of one node.
 */
#ifndef TIPPY_SERIAL_H
#define TIPPY_SERIAL_H

#include "cluster/cluster.h"

/* Call after the access method's placement is set. */
extern void tippy_serial_init(void);

/* The transaction reads or writes a node's rows.  Raises if it is SERIALIZABLE and has used another's. */
extern void tippy_serial_use(TippyNodeId node);

/* Has a SERIALIZABLE transaction used this node's rows?  Then only a commit makes its reads count. */
extern bool tippy_serial_is_here(void);

#endif /* TIPPY_SERIAL_H */
