/*
 * compat.h
 *	  Differences between the major versions of PostgreSQL.
 */
#ifndef TIPPY_COMPAT_H
#define TIPPY_COMPAT_H

#if PG_VERSION_NUM < 150000
#error "tippy needs PostgreSQL 15 or later"
#endif

/* A wait set that lasts until it is freed. */
#if PG_VERSION_NUM >= 170000
#define tippy_create_wait_set(nevents) CreateWaitEventSet(NULL, nevents)
#else
#define tippy_create_wait_set(nevents) CreateWaitEventSet(TopMemoryContext, nevents)
#endif

#if PG_VERSION_NUM >= 170000
#define TIPPY_ANUM_DATABASE_LOCALE Anum_pg_database_datlocale
#else
#define TIPPY_ANUM_DATABASE_LOCALE Anum_pg_database_daticulocale
#endif

/* The local half of this process's virtual transaction id. */
#if PG_VERSION_NUM >= 170000
#define tippy_my_lxid (MyProc->vxid.lxid)
#else
#define tippy_my_lxid (MyProc->lxid)
#endif

#if PG_VERSION_NUM < 180000
#define ProcessStartupProcInterrupts HandleStartupProcInterrupts
#endif

#endif /* TIPPY_COMPAT_H */
