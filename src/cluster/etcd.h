/*
 * etcd.h
 *	  A client for etcd's JSON gateway.
 *
 * Each call tries the endpoints in turn, each with a deadline, serves
 * interrupts meanwhile, and raises if none answers.  A write that raised may
 * still take effect.  Results live in the current memory context.
 */
#ifndef TIPPY_ETCD_H
#define TIPPY_ETCD_H

/*
 * PostgreSQL exports a json_object() too, to which our calls would bind; use
 * json_pack("{}").  Jansson is linked so that its own calls stay inside it.
 */
#define json_object tippy_never_call_json_object
#include <jansson.h>
#undef json_object

#include "nodes/pg_list.h"

typedef struct TippyEtcdPair
{
	char *key;
	char *value;
	int64 created;	/* revision */
	int64 modified; /* revision */
	int64 lease;
} TippyEtcdPair;

/* Writes that take effect together, if all the conditions hold. */
typedef struct TippyEtcdTxn
{
	const char *prefix; /* of all its keys */
	json_t *conditions;
	json_t *writes;
} TippyEtcdTxn;

/* Hand a new JSON value to the current memory context, which will release it. */
extern json_t *tippy_json(json_t *value);

/* Compact text with sorted keys, so that equal values have equal text. */
extern char *tippy_json_text(const json_t *value);

/* A linearizable read of all pairs under a prefix, in order; the keys lose the prefix. */
extern List *tippy_etcd_read(const char *prefix, int64 *revision);

/* The same as of an earlier revision.  Returns false if etcd does not have that. */
extern bool tippy_etcd_read_past(const char *prefix, int64 revision, List **pairs);

extern TippyEtcdTxn *tippy_etcd_begin(const char *prefix);
extern void tippy_etcd_if_value(TippyEtcdTxn *txn, const char *key, const char *value);

/* In these two, revision 0 stands for a key that does not exist. */
extern void tippy_etcd_if_created(TippyEtcdTxn *txn, const char *key, int64 revision);
extern void tippy_etcd_if_modified(TippyEtcdTxn *txn, const char *key, int64 revision);

extern void tippy_etcd_put(TippyEtcdTxn *txn, const char *key, const json_t *value, int64 lease);
extern void tippy_etcd_delete(TippyEtcdTxn *txn, const char *key);
extern void tippy_etcd_delete_all(TippyEtcdTxn *txn);

/*
 * Returns false if a condition failed.  That includes a transaction that took
 * effect at one endpoint, unanswered, and was sent again to the next.
 */
extern bool tippy_etcd_commit(TippyEtcdTxn *txn);

extern int64 tippy_etcd_grant(int seconds);

/* Returns false if the lease has expired. */
extern bool tippy_etcd_renew(int64 lease);

/* Give up a lease if etcd answers at once.  Never raises. */
extern void tippy_etcd_revoke(int64 lease);

/*
 * Watch a prefix at the endpoint that answered last, unless that is being done.
 * The watch fires when it is established, and then at every change, so a read
 * after each firing misses nothing.  Asking whether it fired resets it.
 */
extern void tippy_etcd_watch(const char *prefix);
extern bool tippy_etcd_watch_fired(void);

/*
 * In place of asking and reading, which costs a round trip: bring the result of
 * a read up to date with the changes that the watch has reported.  Returns false
 * if a read is needed after all.  A transaction's changes arrive together.
 */
extern bool tippy_etcd_watch_apply(const char *prefix, List **pairs, int64 *revision);

/* Sleep until the latch is set, the watch may have fired, or the time is up. */
extern void tippy_etcd_sleep(long timeout_ms);

/* How many members vote; and how many of those in tippy.etcd answer a read of the key in that time. */
extern int tippy_etcd_count_members(void);
extern int tippy_etcd_count_within(const char *key, int64 round_trip_us);

#endif /* TIPPY_ETCD_H */
