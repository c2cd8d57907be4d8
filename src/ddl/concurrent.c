/*
 * concurrent.c
 *	  Create and drop an index on all nodes without keeping writers out.
 *
 * Each node does PostgreSQL's concurrent build or drop by itself, while the index
 * is invalid there, and so no part of the shared schema (see leftover.c).  The
 * schema change proper only flips "indisvalid", on all nodes at once.
 *
 * Writers check a unique index across nodes as soon as it is ready for inserts.
 * So once all nodes have built it, and all earlier writers have ended, comparing
 * the keys that exist finds every duplicate that those checks could have missed.
 *
 * A concurrent statement commits as it goes, so a peer cannot run it as a call.
 * It gets DO LANGUAGE tippy 'statement' on a link of its own instead.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/index.h"
#include "catalog/namespace.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_index.h"
#include "commands/defrem.h"
#include "commands/tablecmds.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "parser/parse_utilcmd.h"
#include "storage/lmgr.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/ruleutils.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "common/compat.h"
#include "common/wire.h"
#include "ddl/internal.h"
#include "peer/link.h"
#include "peer/role.h"
#include "repl/repl.h"
#include "route/xact/call.h"

#define CARRIER_LANGUAGE "tippy"

/* The session's own role, while it runs a peer's statement as a superuser. */
static Oid peer_role;

static TippyNodeSet
other_primaries(void)
{
	return tippy_map()->primaries & ~TIPPY_NODE_BIT(tippy_map()->self);
}

/* The caller's memory context outlasts transactions, and stays the current one. */
static void
next_transaction(void)
{
	MemoryContext context = CurrentMemoryContext;

	while (ActiveSnapshotSet())
		PopActiveSnapshot();
	CommitTransactionCommand();
	StartTransactionCommand();
	MemoryContextSwitchTo(context);
}

static char *
definition_of(Oid index)
{
	TippyRoleScope scope;
	char *sql;

	tippy_sql_begin(&scope, GetUserId());
	sql = pg_get_indexdef_string(index);
	tippy_scope_end(&scope);
	return sql;
}

static Form_pg_index
index_form(Oid index)
{
	HeapTuple tuple = SearchSysCacheCopy1(INDEXRELID, ObjectIdGetDatum(index));

	if (!HeapTupleIsValid(tuple))
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("the index was dropped concurrently")));
	return (Form_pg_index) GETSTRUCT(tuple);
}

static void
set_valid(Oid index, bool valid)
{
	Form_pg_index form = index_form(index);

	if (form->indisvalid == valid)
		return;
	index_set_state_flags(index, valid ? INDEX_CREATE_SET_VALID : INDEX_DROP_CLEAR_VALID);
	CacheInvalidateRelcacheByRelid(form->indrelid);
	CommandCounterIncrement();
}

/* Have each peer run a concurrent statement.  An error or a cancel stops them all. */
static void
run_on_peers(TippyNodeSet peers, const char *sql)
{
	char *carrier = psprintf("DO LANGUAGE " CARRIER_LANGUAGE " %s", quote_literal_cstr(sql));
	TippyLink **links = palloc0(TIPPY_MAX_NODES * sizeof(TippyLink *));

	/* Builds on this node wait for older snapshots, and their statements may be waiting for ours. */
	next_transaction();
	InvalidateCatalogSnapshot();

	PG_TRY();
	{
		foreach_node_id (node, peers)
		{
			links[node] = tippy_link_acquire(node);
			tippy_link_add(links[node], carrier, NULL);
			tippy_link_send(links[node]);
		}
		foreach_node_id (node, peers)
			while (tippy_link_next_row(links[node], &(StringInfoData){0}))
				CHECK_FOR_INTERRUPTS();
	}
	PG_FINALLY();
	{
		foreach_node_id (node, peers)
			if (links[node] != NULL)
				tippy_link_release(links[node]);
	}
	PG_END_TRY();
}

static void
build_for_peer(const char *sql, TippyRoleScope *scope, IndexStmt *statement)
{
	Oid table = RangeVarGetRelid(statement->relation, ShareUpdateExclusiveLock, false);
	Oid index;

	/* Parsing a literal can run a user's code.  The build becomes the table's owner by itself. */
	SetUserIdAndSecContext(tippy_object_owner(tippy_object(RelationRelationId, table)),
						   scope->security | SECURITY_LOCAL_USERID_CHANGE | SECURITY_RESTRICTED_OPERATION);
	statement = transformIndexStmt(table, statement, sql);
	SetUserIdAndSecContext(scope->user, scope->security);

	statement->concurrent = true;
	index = tippy_define_index(table, statement).objectId;
	CommandCounterIncrement();
	set_valid(index, false);
}

static void
drop_for_peer(const TippyRoleScope *scope, DropStmt *statement)
{
	SetUserIdAndSecContext(scope->user, scope->security);
	if (tippy_is_leftover(RangeVarGetRelid(makeRangeVarFromNameList(linitial(statement->objects)), NoLock, true)))
		RemoveRelations(statement);
}

static void
return_rights(void)
{
	if (OidIsValid(peer_role))
		SetUserIdAndSecContext(peer_role, 0);
	peer_role = InvalidOid;
}

/* An abort goes back to the role that its own transaction began with, which may be the borrowed one. */
static void
on_transaction_event(XactEvent event, void *arg)
{
	if (event == XACT_EVENT_ABORT)
		return_rights();
}

/* The node that sent the statement has checked its author's rights. */
static void
borrow_rights(void)
{
	static bool registered;

	if (!registered)
		RegisterXactCallback(on_transaction_event, NULL);
	registered = true;
	peer_role = GetUserId();
	SetUserIdAndSecContext(BOOTSTRAP_SUPERUSERID, 0);
}

/* If this is a concurrent statement from another node, run it and return true. */
bool
tippy_serve_concurrently(const TippyUtility *utility)
{
	const char *language = "";
	const char *sql = NULL;
	TippyRoleScope scope;
	Node *statement;
	ListCell *cell;

	if (!IsA(utility->statement->utilityStmt, DoStmt))
		return false;
	foreach (cell, ((DoStmt *) utility->statement->utilityStmt)->args)
	{
		DefElem *option = lfirst(cell);

		*(strcmp(option->defname, "language") == 0 ? &language : &sql) = strVal(option->arg);
	}
	if (strcmp(language, CARRIER_LANGUAGE) != 0 || sql == NULL || !tippy_role_is_peer())
		return false;
	PreventInTransactionBlock(utility->context == PROCESS_UTILITY_TOPLEVEL, "a concurrent index statement");

	borrow_rights();

	/* The scope's settings last until the statement first commits, which is after it has read its names. */
	tippy_sql_begin(&scope, GetUserId());
	statement = tippy_sql_parse(sql)->utilityStmt;
	if (IsA(statement, IndexStmt))
		build_for_peer(sql, &scope, (IndexStmt *) statement);
	else if (IsA(statement, DropStmt) && ((DropStmt *) statement)->removeType == OBJECT_INDEX)
		drop_for_peer(&scope, (DropStmt *) statement);
	else
		ereport(ERROR, (errcode(ERRCODE_PROTOCOL_VIOLATION), errmsg("expected CREATE INDEX or DROP INDEX")));
	return_rights();
	next_transaction();
	return true;
}

/* request := table:relation */
static void
serve_outwait(StringInfo request, StringInfo reply)
{
	LOCKTAG tag;

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, tippy_wire_get_relation(request, NoLock));
	WaitForLockers(tag, ShareLock, false);
}

/* Wait for the transactions that are writing to a table on any node. */
static void
outwait_writers(Oid table)
{
	StringInfoData request;

	initStringInfo(&request);
	tippy_wire_put_relation(&request, table);
	tippy_call(tippy_map()->primaries, "ddl.outwait", &request, NULL);
}

/* request := header valid:int8 table:relation index:relation definition */
static void
serve_flip(StringInfo request, StringInfo reply)
{
	int level = tippy_ddl_accept_request(request);
	bool valid = pq_getmsgbyte(request);
	Oid table = tippy_wire_get_relation(request, ShareUpdateExclusiveLock);
	Oid index = tippy_wire_get_relation(request, ShareUpdateExclusiveLock);
	const char *definition = tippy_wire_get_string(request);
	Form_pg_index form = index_form(index);

	tippy_check_owner(tippy_object(RelationRelationId, table));
	if (form->indrelid != table ||
		(valid && (!form->indisready || !tippy_texts_agree(definition_of(index), definition))))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("index \"%s\" was changed while it was being built", get_rel_name(index)),
						errhint("Drop the index, and create it again.")));
	set_valid(index, valid);
	tippy_repl_mark_schema_change();
	AtEOXact_GUC(true, level);
}

/* The caller holds the schema lock. */
static void
flip_everywhere(Oid index, bool valid, const TippyDdl *ddl)
{
	StringInfoData request;

	tippy_ddl_start_request(&request, ddl);
	pq_sendbyte(&request, valid);
	tippy_wire_put_relation(&request, index_form(index)->indrelid);
	tippy_wire_put_relation(&request, index);
	tippy_wire_put_string(&request, definition_of(index));
	tippy_call(ddl->peers | TIPPY_NODE_BIT(tippy_map()->self), "ddl.flip", &request, NULL);
}

static List *
indexes_of(Oid table)
{
	Relation rel = table_open(table, AccessShareLock);
	List *indexes = RelationGetIndexList(rel);

	table_close(rel, AccessShareLock);
	return indexes;
}

/* Run the statement here.  Returns the new index, which only this transaction sees as valid; or InvalidOid. */
static Oid
build_here(const TippyUtility *utility, Oid table)
{
	MemoryContext context = CurrentMemoryContext;
	LockRelId lock = {.relId = table, .dbId = MyDatabaseId};
	List *old;
	List *new;

	/* With this, no other index can come about meanwhile.  An abort releases it. */
	LockRelationIdForSession(&lock, ShareUpdateExclusiveLock);
	old = indexes_of(table);
	tippy_run_watched(utility, TIPPY_WATCH_IGNORE, NULL);
	MemoryContextSwitchTo(context);
	CommandCounterIncrement();
	new = list_difference_oid(indexes_of(table), old);
	UnlockRelationIdForSession(&lock, ShareUpdateExclusiveLock);
	return new != NIL ? linitial_oid(new) : InvalidOid;
}

static void
create_concurrently(const TippyUtility *utility, IndexStmt *statement)
{
	Oid table = RangeVarGetRelid(statement->relation, NoLock, false);
	List *wholes = list_make1(tippy_object(RelationRelationId, table));
	Oid index = build_here(utility, table);
	TippyDdl ddl = {0};
	TippyNodeSet peers;

	if (!OidIsValid(index))
		return;

	/* Send the functions and types that the index needs. */
	if (tippy_script_for(wholes, TIPPY_HAS_ALL_SHARED) != NIL)
	{
		tippy_ddl_lock(NULL, &ddl);
		tippy_send_script(tippy_script_for(wholes, TIPPY_HAS_ALL_SHARED), &ddl);
	}
	set_valid(index, false);

	peers = other_primaries();
	run_on_peers(peers, definition_of(index));
	if (statement->unique && tippy_table_is_shared(table))
	{
		outwait_writers(table);
		tippy_check_new_index(index, peers);
		next_transaction();
	}

	tippy_ddl_lock(NULL, &ddl);
	if (ddl.peers != peers)
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("the cluster's nodes changed while the index was being built"),
						errhint("Drop the index, and create it again.")));
	flip_everywhere(index, true, &ddl);
}

/* Would PostgreSQL drop this index concurrently? */
static bool
stands_alone(Oid index)
{
	ObjectAddress *object = tippy_object(RelationRelationId, index);
	ListCell *cell;

	foreach (cell, tippy_dependencies(object))
		if (((Form_pg_depend) lfirst(cell))->deptype == DEPENDENCY_INTERNAL)
			return false;
	return get_rel_relkind(index) == RELKIND_INDEX && !get_rel_relispartition(index) && tippy_dependents(object) == NIL;
}

static void
drop_concurrently(const TippyUtility *utility, DropStmt *statement)
{
	RangeVar *name = makeRangeVarFromNameList(linitial(statement->objects));
	TippyDdl ddl = {0};
	Oid index;

	tippy_ddl_lock(NULL, &ddl);
	index = RangeVarGetRelid(name, NoLock, true);

	/* Otherwise the statement has nothing to do, or fails with PostgreSQL's own error. */
	if (list_length(statement->objects) == 1 && statement->behavior == DROP_RESTRICT && stands_alone(index))
	{
		Oid table = index_form(index)->indrelid;
		char *sql = psprintf("DROP INDEX CONCURRENTLY IF EXISTS %s", tippy_qualified_name(index));

		if (!tippy_is_leftover(index))
			flip_everywhere(index, false, &ddl);
		next_transaction();

		/* A writer that takes the index for valid counts on every node to have it. */
		outwait_writers(table);
		run_on_peers(ddl.peers, sql);
	}

	next_transaction();
	PushActiveSnapshot(GetTransactionSnapshot());
	tippy_run_watched(utility, TIPPY_WATCH_REFUSE, NULL);
}

void
tippy_run_concurrently(const TippyUtility *utility)
{
	Node *statement = utility->statement->utilityStmt;

	PreventInTransactionBlock(utility->context == PROCESS_UTILITY_TOPLEVEL,
							  IsA(statement, IndexStmt) ? "CREATE INDEX CONCURRENTLY" : "DROP INDEX CONCURRENTLY");
	tippy_cluster_wait_open();
	if (IsA(statement, IndexStmt))
		create_concurrently(utility, (IndexStmt *) statement);
	else
		drop_concurrently(utility, castNode(DropStmt, statement));
}

void
tippy_concurrent_init(void)
{
	tippy_call_register("ddl.outwait", serve_outwait);
	tippy_call_register("ddl.flip", serve_flip);
}
