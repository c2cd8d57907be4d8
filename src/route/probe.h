/*
 * probe.h
 *	  Look among this node's rows for keys that another node has written.
 */
#ifndef TIPPY_PROBE_H
#define TIPPY_PROBE_H

#include "nodes/execnodes.h"

#include "common/wire.h"

extern void tippy_probe_init(void);

/* How the key columns of an index travel. */
extern TippyWireType *tippy_probe_key_types(Relation rel, IndexInfo *info);

#endif /* TIPPY_PROBE_H */
