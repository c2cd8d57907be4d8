/*
 * leader.h
 *	  Electing the leader, and what it does.
 */
#ifndef TIPPY_LEADER_H
#define TIPPY_LEADER_H

#include "cluster/records.h"

/*
 * Stand for election if nobody leads; take the next decision if we do.  Returns
 * true if it tried to write, after which the records must be read again.
 */
extern bool tippy_lead(TippyRecords *records, int64 lease, TippyNodeSet silent);

#endif /* TIPPY_LEADER_H */
