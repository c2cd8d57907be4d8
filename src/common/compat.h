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

/* The names that 16 gave to a relation's file and to the outcome of an update. */
#if PG_VERSION_NUM >= 160000
#define tippy_relation_file(rel) ((rel)->rd_locator)
#define tippy_change_file(change) ((change)->data.tp.rlocator)
#define tippy_file_tablespace(file) ((file).spcOid)
#define tippy_file_database(file) ((file).dbOid)
#define tippy_file_number(file) ((file).relNumber)
#define tippy_stat_dead_tuples(entry) ((entry)->dead_tuples)
#define tippy_tuplesort_next_datum(sort, value, isnull) tuplesort_getdatum(sort, true, true, value, isnull, NULL)
#else
#define RelFileLocator RelFileNode
#define relation_set_new_filelocator relation_set_new_filenode
#define TU_UpdateIndexes bool
#define TU_None false
#define tippy_relation_file(rel) ((rel)->rd_node)
#define tippy_change_file(change) ((change)->data.tp.relnode)
#define tippy_file_tablespace(file) ((file).spcNode)
#define tippy_file_database(file) ((file).dbNode)
#define tippy_file_number(file) ((file).relNode)
#define tippy_stat_dead_tuples(entry) ((entry)->n_dead_tuples)
#define tippy_tuplesort_next_datum(sort, value, isnull) tuplesort_getdatum(sort, true, value, isnull, NULL)
#endif

/* A tuple in logical decoding, a backend's number, and two tests that 17 changed. */
#if PG_VERSION_NUM >= 170000
#define TippyDecodedTuple HeapTuple
#define tippy_decoded_tuple(decoded) (decoded)
#define tippy_lock_held_by_me(tag, mode) LockHeldByMe(tag, mode, false)
#else
#define TippyDecodedTuple ReorderBufferTupleBuf *
#define tippy_decoded_tuple(decoded) (&(decoded)->tuple)
#define tippy_lock_held_by_me(tag, mode) LockHeldByMe(tag, mode)
#define ProcNumber BackendId
#define INVALID_PROC_NUMBER InvalidBackendId
#define AmAutoVacuumWorkerProcess() IsAutoVacuumWorkerProcess()
#endif

#endif /* TIPPY_COMPAT_H */
