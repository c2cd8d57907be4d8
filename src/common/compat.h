/*
 * compat.h
 *	  Differences between the major versions of PostgreSQL.
 */
#ifndef TIPPY_COMPAT_H
#define TIPPY_COMPAT_H

#if PG_VERSION_NUM < 150000
#error "tippy needs PostgreSQL 15 or later"
#endif

#if PG_VERSION_NUM >= 160000
#include "parser/parse_relation.h"
#include "varatt.h"
#endif
#if PG_VERSION_NUM >= 180000
#include "commands/explain_format.h"
#include "commands/explain_state.h"
#endif

#if PG_VERSION_NUM >= 160000
#define tippy_schema_permits(schema, role, privilege) \
	(object_aclcheck(NamespaceRelationId, schema, role, privilege) == ACLCHECK_OK)
#else
#define tippy_schema_permits(schema, role, privilege) (pg_namespace_aclcheck(schema, role, privilege) == ACLCHECK_OK)
#endif

#if PG_VERSION_NUM >= 160000
#define tippy_function_permits(function, role) \
	(object_aclcheck(ProcedureRelationId, function, role, ACL_EXECUTE) == ACLCHECK_OK)
#else
#define tippy_function_permits(function, role) (pg_proc_aclcheck(function, role, ACL_EXECUTE) == ACLCHECK_OK)
#endif

/* A string that a setting's check hook may hand over, or NULL. */
#if PG_VERSION_NUM >= 160000
#define tippy_guc_strdup(string) guc_strdup(LOG, string)
#else
#define tippy_guc_strdup(string) strdup(string)
#endif

#if PG_VERSION_NUM >= 170000
#define tippy_new_wait_event(name) WaitEventExtensionNew(name)
#else
#define tippy_new_wait_event(name) ((void) (name), PG_WAIT_EXTENSION)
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
#define tippy_relation_set_new_file(rel) RelationSetNewRelfilenumber(rel, (rel)->rd_rel->relpersistence)
#define tippy_change_file(change) ((change)->data.tp.rlocator)
#define tippy_file_tablespace(file) ((file).spcOid)
#define tippy_file_database(file) ((file).dbOid)
#define tippy_file_number(file) ((file).relNumber)
#define tippy_stat_dead_tuples(entry) ((entry)->dead_tuples)
#define tippy_tuplesort_next_datum(sort, value, isnull) tuplesort_getdatum(sort, true, true, value, isnull, NULL)
#else
#define RelFileLocator RelFileNode
#define GetNewRelFileNumber GetNewRelFileNode
#define RelationAssumeNewRelfilelocator RelationAssumeNewRelfilenode
#define relation_set_new_filelocator relation_set_new_filenode
#define TU_UpdateIndexes bool
#define TU_None false
#define TU_All true
#define tippy_relation_file(rel) ((rel)->rd_node)
#define tippy_relation_set_new_file(rel) RelationSetNewRelfilenode(rel, (rel)->rd_rel->relpersistence)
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

/* Calls that gained an argument.  Each macro does what 15's call does. */
#if PG_VERSION_NUM >= 160000
#define tippy_origin_session_setup(origin) replorigin_session_setup(origin, 0)
#define tippy_simple_heap_update(rel, tid, tuple) simple_heap_update(rel, tid, tuple, &(TU_UpdateIndexes){TU_None})
#else
#define tippy_origin_session_setup(origin) replorigin_session_setup(origin)
#define tippy_simple_heap_update(rel, tid, tuple) simple_heap_update(rel, tid, tuple)
#endif

#if PG_VERSION_NUM >= 170000
#define tippy_log_logical_message(prefix, text, size, in_xact) LogLogicalMessage(prefix, text, size, in_xact, false)
#define tippy_create_logical_slot(name, persistency) ReplicationSlotCreate(name, true, persistency, false, false, false)
#else
#define tippy_log_logical_message(prefix, text, size, in_xact) LogLogicalMessage(prefix, text, size, in_xact)
#define tippy_create_logical_slot(name, persistency) ReplicationSlotCreate(name, true, persistency, false)
#endif

#if PG_VERSION_NUM >= 180000
#define tippy_acquire_slot(name, nowait) ReplicationSlotAcquire(name, nowait, false)
#define tippy_xact_lock_is_free(xid) ConditionalXactLockTableWait(xid, false)
#define tippy_vacuum_delay_point() vacuum_delay_point(false)
#define tippy_index_beginscan(rel, index, snapshot, nkeys) index_beginscan(rel, index, snapshot, NULL, nkeys, 0)
#else
#define tippy_acquire_slot(name, nowait) ReplicationSlotAcquire(name, nowait)
#define tippy_xact_lock_is_free(xid) ConditionalXactLockTableWait(xid)
#define tippy_vacuum_delay_point() vacuum_delay_point()
#define tippy_index_beginscan(rel, index, snapshot, nkeys) index_beginscan(rel, index, snapshot, nkeys, 0)
#endif

/* What follows the QueryDesc among the parameters of ExecutorRun_hook. */
#if PG_VERSION_NUM >= 180000
#define TIPPY_RUN_PARAMETERS ScanDirection direction, uint64 count
#define TIPPY_RUN_ARGUMENTS direction, count
#else
#define TIPPY_RUN_PARAMETERS ScanDirection direction, uint64 count, bool execute_once
#define TIPPY_RUN_ARGUMENTS direction, count, execute_once
#endif

#if PG_VERSION_NUM < 180000
#define ReorderBufferAllocChange ReorderBufferGetChange
#define ReorderBufferAllocTupleBuf ReorderBufferGetTupleBuf
#endif

/* Without this flag, 17's heap may answer a bitmap scan without looking at the page. */
#if PG_VERSION_NUM >= 170000 && PG_VERSION_NUM < 180000
#define TIPPY_SO_NEED_TUPLES SO_NEED_TUPLES
#else
#define TIPPY_SO_NEED_TUPLES 0
#endif

/* The role whose privileges are checked for a table, if not the current one. */
#if PG_VERSION_NUM >= 160000
#define tippy_rte_check_as(query, rte) \
	((rte)->perminfoindex != 0 ? getRTEPermissionInfo((query)->rteperminfos, rte)->checkAsUser : InvalidOid)
#define tippy_rte_set_check_as(query, rte, role) \
	((rte)->perminfoindex != 0 ? (void) (getRTEPermissionInfo((query)->rteperminfos, rte)->checkAsUser = (role)) : \
								 (void) 0)
#define tippy_all_settings(count) get_guc_variables(count)
#define tippy_group_clause(root) ((root)->processed_groupClause)
#else
#define tippy_rte_check_as(query, rte) ((rte)->checkAsUser)
#define tippy_rte_set_check_as(query, rte, role) ((rte)->checkAsUser = (role))
#define tippy_all_settings(count) (*(count) = GetNumConfigOptions(), get_guc_variables())
#define tippy_group_clause(root) ((root)->parse->groupClause)
#define EXEC_FLAG_EXPLAIN_GENERIC 0
#endif

#if PG_VERSION_NUM >= 170000
#define tippy_client_has_input() (pq_buffer_remaining_data() > 0)
#else
#define tippy_client_has_input() pq_buffer_has_data()
#endif

#if PG_VERSION_NUM >= 180000
#define tippy_primary_key_index(rel) RelationGetPrimaryKeyIndex(rel, false)
#define tippy_executor_run(query) ExecutorRun(query, ForwardScanDirection, 0)
#else
#define tippy_primary_key_index(rel) RelationGetPrimaryKeyIndex(rel)
#define tippy_executor_run(query) ExecutorRun(query, ForwardScanDirection, 0, true)
#endif

/* May the current role refresh a materialized view that it does not own? */
#if PG_VERSION_NUM >= 170000
#define tippy_may_maintain(relid) (pg_class_aclcheck(relid, GetUserId(), ACL_MAINTAIN) == ACLCHECK_OK)
#else
#define tippy_may_maintain(relid) false
#endif

/* CREATE INDEX on a plain table, for a caller that has checked the rights. */
#if PG_VERSION_NUM >= 160000
#define tippy_define_index(table, statement) \
	DefineIndex(table, statement, InvalidOid, InvalidOid, InvalidOid, 0, false, false, true, false, true)
#else
#define tippy_define_index(table, statement) \
	DefineIndex(table, statement, InvalidOid, InvalidOid, InvalidOid, false, false, true, false, true)
#endif

/* What a plan needs of each table, how a partition gets its parent's expressions, and how a row is indexed. */
#if PG_VERSION_NUM >= 160000
#define TippyPermissions RTEPermissionInfo
#define tippy_plan_permissions(plan) ((plan)->permInfos)
#define tippy_check_permissions(plan) ((void) ExecCheckPermissions((plan)->rtable, (plan)->permInfos, true))
#define tippy_adjust_for_child(root, node, rel) adjust_appendrel_attrs_multilevel(root, node, rel, (rel)->top_parent)
#define tippy_insert_index_tuples(info, row, estate, which) \
	ExecInsertIndexTuples(info, row, estate, false, false, NULL, NIL, (which) == TU_Summarizing)
#else
#define TippyPermissions RangeTblEntry
#define tippy_plan_permissions(plan) ((plan)->rtable)
#define tippy_check_permissions(plan) ((void) ExecCheckRTPerms((plan)->rtable, true))
#define tippy_adjust_for_child(root, node, rel) \
	adjust_appendrel_attrs_multilevel(root, node, (rel)->relids, (rel)->top_parent_relids)
#define tippy_insert_index_tuples(info, row, estate, which) \
	ExecInsertIndexTuples(info, row, estate, false, false, NULL, NIL)
#endif

#if PG_VERSION_NUM >= 180000
#define tippy_check_index_constraints(info, row, estate, rival, arbiters) \
	ExecCheckIndexConstraints(info, row, estate, rival, &(ItemPointerData){0}, arbiters)
#else
#define tippy_check_index_constraints ExecCheckIndexConstraints
#endif

/* Index a row for ON CONFLICT, and map a parent's columns to a partition's. */
#if PG_VERSION_NUM >= 160000
#define tippy_insert_speculative_index_tuples(info, row, estate, conflict, arbiters) \
	ExecInsertIndexTuples(info, row, estate, false, true, conflict, arbiters, false)
#define tippy_attribute_map(from, to) build_attrmap_by_name_if_req(from, to, false)
#else
#define tippy_insert_speculative_index_tuples(info, row, estate, conflict, arbiters) \
	ExecInsertIndexTuples(info, row, estate, false, true, conflict, arbiters)
#define tippy_attribute_map(from, to) build_attrmap_by_name_if_req(from, to)
#endif

/* Are COPY's prepared defaults indexed by column, rather than listed beside "defmap"? */
#define TIPPY_COPY_DEFAULTS_BY_COLUMN (PG_VERSION_NUM >= 160000)

/* Have an expression of a query refer to tables and functions, and not to its joins or its grouping. */
#if PG_VERSION_NUM >= 180000
#define tippy_flatten_aliases(query, node) \
	flatten_join_alias_vars(NULL, query, (query)->hasGroupRTE ? flatten_group_exprs(NULL, query, node) : (node))
#elif PG_VERSION_NUM >= 160000
#define tippy_flatten_aliases(query, node) flatten_join_alias_vars(NULL, query, node)
#else
#define tippy_flatten_aliases(query, node) flatten_join_alias_vars(query, node)
#endif

#endif /* TIPPY_COMPAT_H */
