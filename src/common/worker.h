/*
 * worker.h
 *	  What all background workers do alike.
 */
#ifndef TIPPY_COMMON_WORKER_H
#define TIPPY_COMMON_WORKER_H

/*
 * Obey SIGHUP and SIGTERM, and connect as BackgroundWorkerInitializeConnectionByOid()
 * does, to no database if it is InvalidOid.  Transactions then run as a superuser,
 * and are READ COMMITTED and READ WRITE.
 */
extern void tippy_worker_connect(Oid database, uint32 flags);

/* Has this process called that? */
extern bool tippy_is_worker;

/* Give a setting a value that neither ALTER DATABASE nor a reload can change. */
extern void tippy_worker_set(const char *name, const char *value);

/* Read the configuration again, if a SIGHUP has come. */
extern void tippy_worker_reload(void);

/* A transaction with an active snapshot.  Both keep the caller's memory context. */
extern void tippy_worker_begin(void);
extern void tippy_worker_commit(void);

#endif /* TIPPY_COMMON_WORKER_H */
