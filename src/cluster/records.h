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
#define TIPPY_TOKEN_LEN 33
#define TIPPY_CHARTER_LEN 2048
#define TIPPY_PREFIX_LEN (4 * NAMEDATALEN + 4)
#define TIPPY_NO_DISTANCE (-1)

typedef enum TippyPolicy
{
	TIPPY_POLICY_COPIES,
	TIPPY_POLICY_TOLERATE
} TippyPolicy;

#define TIPPY_POLICY_COUNT (TIPPY_POLICY_TOLERATE + 1)

typedef struct TippyPolicyInfo
{
	const char *name;
	int initial;
	int least;
	int most;
} TippyPolicyInfo;

extern const TippyPolicyInfo tippy_policies[TIPPY_POLICY_COUNT];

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
	int64 roster;					  /* the roster that it has on disk; 0 unless it is alive */
	int32 distances[TIPPY_MAX_NODES]; /* round trips that it has published, in microseconds */
} TippyMember;

typedef struct TippyOriginRecord
{
	TippyOrigin origin;
	NameData region;
	NameData node;
	TippyNodeId owner; /* the member that issues, or has adopted, its keys */
	uint64 floor;	   /* keys with a lower counter name no shard */
} TippyOriginRecord;

/* The shards of an origin from one counter up to the next run's. */
typedef struct TippyRun
{
	TippyOrigin origin;
	uint64 first;
	TippyNodeId primary;
} TippyRun;

/* Has no pointers, so that it can lie in shared memory. */
typedef struct TippyRecords
{
	TippyMap map;
	char prefix[TIPPY_PREFIX_LEN];

	char charter[TIPPY_CHARTER_LEN]; /* the text of "cluster"; empty if there is none */
	char cluster_id[TIPPY_TOKEN_LEN];
	int64 roster;

	int64 leader_revision; /* at which "leader" was created; 0 if there is none */
	int64 leader_lease;

	int policies[TIPPY_POLICY_COUNT];
	TippyMember members[TIPPY_MAX_NODES];
	int norigins;
	TippyOriginRecord origins[TIPPY_MAX_CLUSTER_ORIGINS]; /* in order */
	int nruns;
	TippyRun runs[TIPPY_MAX_RUNS]; /* in order */
} TippyRecords;

extern const char *const tippy_state_names[];

/* Text with each byte that is not a letter, a digit or one of "_-." written as %XX. */
extern char *tippy_escape(const char *text);
extern char *tippy_records_prefix(const char *cluster, const char *dbname);
extern char *tippy_new_token(void);

/* Both leave map.self unset, and raise if a record is damaged. */
extern TippyRecords *tippy_records_decode(const char *prefix, List *pairs, int64 revision);
extern TippyRecords *tippy_records_read(const char *prefix);

/* Is this key one that a node must remember across a restart? */
extern bool tippy_record_is_durable(const char *key);

extern TippyNodeId tippy_records_find_node(const TippyRecords *records, const char *name);
extern const TippyOriginRecord *tippy_records_find_origin(const TippyRecords *records, TippyOrigin origin);
extern const TippyRun *tippy_records_find_run(const TippyRecords *records, TippyOrigin origin, uint64 counter);

/* The members other than this one whose databases still exist. */
extern TippyNodeSet tippy_records_others(const TippyRecords *records, TippyNodeId node);
extern TippyNodeSet tippy_nodes_in_state(const TippyMap *map, TippyNodeState state);
extern char *tippy_node_names(const TippyMap *map, TippyNodeSet set);

/* What members must have in common, such as "encoding"; NULL if the charter does not say. */
extern const char *tippy_records_trait(const TippyRecords *records, const char *name);

/*
 * Changes.  The caller edits its copy of the records and names what to write.
 * A transaction takes effect only in the same cluster, with the same roster,
 * and if the node and log records that it writes are unchanged.
 */
extern TippyEtcdTxn *tippy_records_begin(const TippyRecords *records);
extern void tippy_records_found(TippyEtcdTxn *txn, TippyRecords *records, json_t *traits);
extern void tippy_records_next_roster(TippyEtcdTxn *txn, TippyRecords *records);
extern void tippy_records_put_node(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id);
extern void tippy_records_put_log(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id);
extern void tippy_records_if_dead(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id);
extern void tippy_records_put_alive(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id, int64 lease);
extern void tippy_records_put_distances(TippyEtcdTxn *txn, const TippyRecords *records, TippyNodeId id);
extern void tippy_records_put_origin(TippyEtcdTxn *txn, const TippyRecords *records, const TippyOriginRecord *origin);
extern void tippy_records_put_run(TippyEtcdTxn *txn, const TippyRecords *records, const TippyRun *run);
extern void tippy_records_put_policy(TippyEtcdTxn *txn, TippyPolicy policy, int value);

/* Remove all trace of a node that was never admitted. */
extern void tippy_records_forget_node(TippyEtcdTxn *txn, TippyRecords *records, TippyNodeId id);

#endif /* TIPPY_RECORDS_H */
