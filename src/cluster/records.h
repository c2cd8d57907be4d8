/*
 * records.h
 *	  What etcd holds about one cluster; records.c describes the format.
 */
#ifndef TIPPY_RECORDS_H
#define TIPPY_RECORDS_H

#include "cluster/cluster.h"
#include "cluster/etcd.h"

#define TIPPY_RECORDS_FORMAT 1
#define TIPPY_MAX_CLUSTER_ORIGINS 256
#define TIPPY_MAX_RUNS 1024
#define TIPPY_MAX_SPANS 2048
#define TIPPY_TOKEN_LEN 33
#define TIPPY_CHARTER_LEN 2048
#define TIPPY_PREFIX_LEN (4 * NAMEDATALEN + 4)
#define TIPPY_NO_DISTANCE (-1)

/* Our revisions are etcd's, with the era above these bits. */
#define TIPPY_ERA_SHIFT 48

/* policy.c has their names and ranges. */
typedef enum TippyPolicy
{
	TIPPY_POLICY_COPIES,
	TIPPY_POLICY_TOLERATE,
	TIPPY_POLICY_SURVIVE_REGION,
	TIPPY_POLICY_PROMOTE
} TippyPolicy;

#define TIPPY_POLICY_COUNT (TIPPY_POLICY_PROMOTE + 1)

typedef struct TippyQuota
{
	NameData region;
	int copies;
} TippyQuota;

/* What the records say of a node beyond its TippyNode. */
typedef struct TippyMember
{
	char token[TIPPY_TOKEN_LEN]; /* random; ties the name to one database's data */
	uint64 server;				 /* see tippy_server_id() */
	uint32 timeline;
	uint32 backup; /* see tippy_backup_id() */
	bool dropped;  /* its database is gone for good */

	int64 node_revision; /* of its two records, for compare-and-swap */
	int64 log_revision;
	int64 lease;					  /* 0 unless it is alive */
	int protocol;					  /* see protocol.h; 0 unless it is alive */
	int64 roster;					  /* the roster that it has on disk; 0 unless it is alive */
	int32 distances[TIPPY_MAX_NODES]; /* round trips that it has published, in microseconds */
} TippyMember;

typedef struct TippyOriginRecord
{
	TippyOrigin origin;
	NameData region;
	NameData node;
	TippyNodeId owner; /* the member that issues, or has adopted, its keys; none if that was removed */
	uint64 floor;	   /* keys with a lower counter name no shard */
} TippyOriginRecord;

/* The shards of an origin from one counter up to the next run's. */
typedef struct TippyRun
{
	TippyOrigin origin;
	uint64 first;
	TippyNodeId primary;
} TippyRun;

/* A move takes a span through these in turn, and back to the first; docs/growth.md says why. */
typedef enum TippySpanPhase
{
	TIPPY_SPAN_SETTLED,	  /* the holder has all its rows */
	TIPPY_SPAN_ANNOUNCED, /* both nodes are asked, and new rows go to the giver */
	TIPPY_SPAN_TURNING,	  /* new rows go to the holder, but the giver still takes them */
	TIPPY_SPAN_EMPTYING	  /* it takes no more, and passes on those that it has */
} TippySpanPhase;

/* See spans.h. */
typedef struct TippySpan
{
	TippyOrigin origin;
	uint64 first;
	uint64 end;	 /* the counter after its last; only tippy_span_at() sets this */
	int64 since; /* the roster at which it last settled */
	int16 holder;
	int16 giver; /* unless it is settled */
	TippySpanPhase phase;
} TippySpan;

/* What operators have asked for.  A node may be in several of these sets. */
typedef enum TippyDuty
{
	TIPPY_DUTY_REBALANCE, /* its region is being balanced */
	TIPPY_DUTY_DRAIN,	  /* it is to hold neither shards nor copies */
	TIPPY_DUTY_EMPTY,	  /* it drains, and has been found to hold no row */
	TIPPY_DUTY_REMOVE,	  /* it is to leave once it is drained */
	TIPPY_DUTY_CLOSED	  /* it leaves for certain, and nobody asks it or serves it */
} TippyDuty;

#define TIPPY_DUTY_COUNT (TIPPY_DUTY_CLOSED + 1)

/* Has no pointers, so that it can lie in shared memory. */
typedef struct TippyRecords
{
	TippyMap map;
	char prefix[TIPPY_PREFIX_LEN];

	char charter[TIPPY_CHARTER_LEN]; /* the text of "cluster"; empty if there is none */
	char cluster_id[TIPPY_TOKEN_LEN];
	int64 roster;
	int64 changed; /* the revision of the newest record that nodes keep on disk */

	bool outdated; /* a node has newer records; see lineage.c */

	int64 leader_revision; /* at which "leader" was created; 0 if there is none */
	int64 leader_lease;

	int policies[TIPPY_POLICY_COUNT];
	uint64 table_policies[TIPPY_POLICY_COUNT]; /* a bit for each value that some table has */
	int nquotas;
	TippyQuota quotas[TIPPY_MAX_NODES];

	TippyNodeSet duties[TIPPY_DUTY_COUNT];
	TippyNodeSet retired; /* ids of removed nodes, which are given out last */
	int nspans;
	TippySpan spans[TIPPY_MAX_SPANS]; /* in order; what they leave out has never moved */

	TippyMember members[TIPPY_MAX_NODES];
	int norigins;
	TippyOriginRecord origins[TIPPY_MAX_CLUSTER_ORIGINS]; /* in order */
	int nruns;
	TippyRun runs[TIPPY_MAX_RUNS]; /* in order */
} TippyRecords;

extern const char *const tippy_state_names[];

/*
 * spelling.c
 *
 * Text with each byte that is not a letter, a digit or one of "_-." written as %XX.
 */
extern char *tippy_escape(const char *text);
extern char *tippy_records_prefix(const char *cluster, const char *dbname);
extern char *tippy_new_token(void);

/* Beside a cluster's prefix, that of the records which src/keys keeps. */
extern char *tippy_sequences_prefix(const char *prefix);

/* For the records that other files describe.  A number is 16 hexadecimal digits, so that keys sort by it. */
extern char *tippy_hex(uint64 number);
extern bool tippy_parse_hex(const char *text, char terminator, uint64 *number);

/* search.c */
extern TippyNodeId tippy_records_find_node(const TippyRecords *records, const char *name);
extern const TippyOriginRecord *tippy_records_find_origin(const TippyRecords *records, TippyOrigin origin);
extern const TippyRun *tippy_records_find_run(const TippyRecords *records, TippyOrigin origin, uint64 counter);

/* The members other than this one whose databases still exist. */
extern TippyNodeSet tippy_records_others(const TippyRecords *records, TippyNodeId node);
extern TippyNodeSet tippy_nodes_in_state(const TippyMap *map, TippyNodeState state);
extern TippyNodeSet tippy_nodes_in_region(const TippyMap *map, const char *region);
extern char *tippy_node_names(const TippyMap *map, TippyNodeSet set);

/* records.c */
extern json_t *tippy_encode_set(const TippyRecords *records, TippyNodeSet set);
extern bool tippy_decode_set(const TippyRecords *records, const json_t *names, TippyNodeSet *set);

/* Both leave map.self unset, and raise if a record is damaged. */
extern TippyRecords *tippy_records_decode(const char *prefix, List *pairs, int64 revision);
extern TippyRecords *tippy_records_read(const char *prefix);

/* Is this key one that a node must remember across a restart? */
extern bool tippy_record_is_durable(const char *key);

/* What members must have in common, such as "encoding"; NULL if the charter does not say. */
extern const char *tippy_records_trait(const TippyRecords *records, const char *name);

/* Were the records restored from a copy that lacked what a node had stored at this revision? */
extern bool tippy_records_passed_over(const TippyRecords *records, int64 changed);

/*
 * Changes.  The caller edits its copy of the records and names what to write.
 * A transaction takes effect only in the same cluster, with the same roster,
 * and if the node and log records that it writes are unchanged.
 */
extern TippyEtcdTxn *tippy_records_begin(const TippyRecords *records);
extern void tippy_records_found(TippyEtcdTxn *txn, TippyRecords *records, json_t *traits);
extern void tippy_records_next_roster(TippyEtcdTxn *txn, TippyRecords *records);
extern void tippy_records_next_era(TippyEtcdTxn *txn, TippyRecords *records);
extern void tippy_records_put_node(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id);
extern void tippy_records_put_log(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id);
extern void tippy_records_if_dead(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id);
extern void tippy_records_put_alive(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id, int64 lease);
extern void tippy_records_put_distances(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id);
extern void tippy_records_put_origin(TippyEtcdTxn *txn, const TippyRecords *records, const TippyOriginRecord *origin);
extern void tippy_records_put_run(TippyEtcdTxn *txn, const TippyRecords *records, const TippyRun *run);

/* Remove a node that holds no rows and follows nobody.  Its origins stay if others hold their shards. */
extern void tippy_records_forget_node(TippyEtcdTxn *txn, TippyRecords *records, TippyNodeId id);

#endif /* TIPPY_RECORDS_H */
