/*
 * database.h
 *	  What this server keeps in shared memory for each member database.
 */
#ifndef TIPPY_DATABASE_H
#define TIPPY_DATABASE_H

#include "port/atomics.h"
#include "storage/condition_variable.h"
#include "storage/latch.h"
#include "storage/lwlock.h"

#include "cluster/records.h"

#define TIPPY_MAX_DATABASES 16
#define TIPPY_MAX_WORKERS 16

/* The first two of a database's workers; the registered ones follow. */
#define TIPPY_AGENT 0
#define TIPPY_PROBER 1

typedef enum TippyPhase
{
	TIPPY_PHASE_FREE,
	TIPPY_PHASE_RESERVED, /* for a CREATE EXTENSION that has not committed */
	TIPPY_PHASE_ACTIVE,
	TIPPY_PHASE_PAUSED, /* without workers, for a command that needs the database to itself */
	TIPPY_PHASE_LEAVING /* dropped; the launcher cleans up and frees the entry */
} TippyPhase;

typedef struct TippyWorker
{
	pid_t pid; /* 0 unless it is running */
	Latch *latch;
	int64 not_before; /* when the launcher may start it next */
} TippyWorker;

/* The error that the agent last ran into. */
typedef struct TippyProblem
{
	int code; /* 0 if there is none */
	char message[512];
	char detail[1024];
	char hint[512];
} TippyProblem;

/*
 * tippy_cluster_lock protects everything.  The fields up to "generation" may
 * also be read without it.
 */
typedef struct TippyDatabase
{
	Oid oid;
	TippyPhase phase;
	bool loaded;  /* the records are there, and list this node */
	bool refused; /* the problem forbids serving */
	bool open;	  /* loaded, not refused, and past joining */

	/* Written by the prober. */
	pg_atomic_uint64 silent;
	int32 distances[TIPPY_MAX_NODES];

	pg_atomic_uint64 lease_end;		 /* see tippy_cluster_lease_end() */
	pg_atomic_uint64 resigned_epoch; /* see tippy_cluster_resign() */

	/* Grows with every change of the records, also when the entry is reused. */
	pg_atomic_uint64 generation;

	/* Broadcast when the phase, the workers, the records or the problem change. */
	ConditionVariable changed;

	NameData name;
	TippyWorker workers[TIPPY_MAX_WORKERS];
	TippyProblem problem;
	char join_problem[1024];
	char silences[TIPPY_MAX_NODES][256]; /* why each silent peer's last probe failed, if the prober knows */

	/* Requests to the agent. */
	uint64 syncs_wanted;
	uint64 syncs_done;
	TippyCopyReport report;

	TippyRecords records;
} TippyDatabase;

typedef struct TippyClusterShared
{
	Latch *launcher;
	bool scouted; /* every database that was a member at the start has its entry */
	TippyDatabase databases[TIPPY_MAX_DATABASES];
} TippyClusterShared;

/* Both are NULL on a server without tippy.etcd. */
extern TippyClusterShared *tippy_cluster_shared;
extern LWLock *tippy_cluster_lock;

#define foreach_database(database) \
	for (TippyDatabase *database = tippy_cluster_shared->databases; \
		 database < tippy_cluster_shared->databases + TIPPY_MAX_DATABASES; database++)

extern void tippy_database_init(void);

/* The entry of a database that is active or paused, or NULL.  Takes no lock. */
extern TippyDatabase *tippy_database_find(Oid oid);
extern int tippy_database_count(void);

/*
 * The current database's entry; if it has none, a new one in the given phase.
 * Waits for a dropped database of the same name to leave; raises if all are taken.
 */
extern TippyDatabase *tippy_database_claim(TippyPhase phase);

/* These never raise, so they may be called while a transaction ends. */
extern void tippy_database_set_phase(TippyDatabase *database, TippyPhase phase);
extern void tippy_database_wake(TippyDatabase *database, int worker);
extern void tippy_wake_launcher(void);

/*
 * Sleep until the entry changes; returns false at the deadline, which is in
 * tippy_now_ms().  Call ConditionVariableCancelSleep() after the loop.
 */
extern bool tippy_database_wait(TippyDatabase *database, int64 deadline);

/* For the agent: show records to the server, which clears the problem, or note one.  True if that is news. */
extern void tippy_database_publish(TippyDatabase *database, const TippyRecords *records);
extern bool tippy_database_set_problem(TippyDatabase *database, const ErrorData *error, bool refused);

/* The current database's records, brought up to date as tippy_map() is. */
extern const TippyRecords *tippy_records(void);

/* Report at "elevel" why the current database is not open, or could not do what "message" says. */
extern void tippy_database_report(int elevel, TippyDatabase *database, const char *message);

#endif /* TIPPY_DATABASE_H */
