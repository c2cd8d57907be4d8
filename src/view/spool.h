/*
 * spool.h
 *	  Messages of a feed that wait their turn, in work_mem or else in a temporary file.
 *
 * A spool belongs to no transaction.  It is a tuplestore, whose own functions count, rewind and end it.
 */
#ifndef TIPPY_VIEW_SPOOL_H
#define TIPPY_VIEW_SPOOL_H

#include "lib/stringinfo.h"
#include "utils/tuplestore.h"

/* Makes the spool if it is NULL. */
extern void tippy_spool_add(Tuplestorestate **spool, const StringInfoData *message);

/* There must be one.  It lasts until the next call, for any spool. */
extern StringInfoData tippy_spool_next(Tuplestorestate *spool);

#endif /* TIPPY_VIEW_SPOOL_H */
