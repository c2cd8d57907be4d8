/*
 * spool.h
 *	  A queue of messages that goes to disk past work_mem.
 */
#ifndef TIPPY_SPOOL_H
#define TIPPY_SPOOL_H

#include "lib/stringinfo.h"

typedef struct TippySpool TippySpool;

/* The spool belongs to the current memory context and resource owner. */
extern TippySpool *tippy_spool_create(void);

/* This one belongs to no transaction, and lasts until it is freed. */
extern TippySpool *tippy_spool_create_lasting(void);

/* Add the unread part of a message. */
extern void tippy_spool_put(TippySpool *spool, const StringInfoData *message);

/* Replace the contents of "message" with the next one, if there is one. */
extern bool tippy_spool_get(TippySpool *spool, StringInfo message);

/* Messages that have been read still count, and can be read again. */
extern int64 tippy_spool_count(TippySpool *spool);
extern void tippy_spool_rewind(TippySpool *spool);

extern void tippy_spool_free(TippySpool *spool);

#endif /* TIPPY_SPOOL_H */
