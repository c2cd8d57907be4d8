/*
 * announce.h
 *	  What a node writes about itself in the records.
 */
#ifndef TIPPY_ANNOUNCE_H
#define TIPPY_ANNOUNCE_H

#include "cluster/records.h"

/*
 * For the agent, which holds the lease: put right the next thing that is out of date.
 * Returns true if it tried to write, after which the records must be read again.
 */
extern bool tippy_announce(TippyRecords *records, int64 lease);

#endif /* TIPPY_ANNOUNCE_H */
