/*
 * lineage.h
 *	  Tell the records that a node has acted on from those of an old etcd.
 */
#ifndef TIPPY_LINEAGE_H
#define TIPPY_LINEAGE_H

#include "cluster/records.h"

/* Did what etcd holds grow out of the records on this node's disk?  May ask etcd once more. */
extern bool tippy_lineage_continues(const TippyRecords *found);

/* Mark records that did not, so that nodes which know no better refuse them too. */
extern void tippy_lineage_disown(const TippyRecords *found);

#endif /* TIPPY_LINEAGE_H */
