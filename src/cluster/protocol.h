/*
 * protocol.h
 *	  The version of all that nodes say to each other.
 *
 * Releases with one version work together, so that their nodes can be upgraded
 * in turn.  Raise it with any change that an older node would misread.
 */
#ifndef TIPPY_PROTOCOL_H
#define TIPPY_PROTOCOL_H

#include "cluster/records.h"

#define TIPPY_PROTOCOL_VERSION 2

/* Raise unless a message of this version can be read. */
extern void tippy_protocol_check(int version);

/* Raise if a node that is alive has another version.  Call before saying that this one is alive. */
extern void tippy_protocol_check_members(const TippyRecords *records);

#endif /* TIPPY_PROTOCOL_H */
