/*
 * validate.c
 *	  Validate foreign keys and exclusion constraints, once all nodes have them.
 *
 * Each node's build of an exclusion constraint has compared its own rows.  What
 * remains is to probe every node's keys on the others, as if they were new.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xact.h"
#include "catalog/objectaccess.h"
#include "catalog/pg_constraint.h"
#include "commands/trigger.h"
#include "miscadmin.h"
#include "postmaster/bgworker.h"
#include "tcop/utility.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/syscache.h"

#include "common/scope.h"
#include "common/wire.h"
#include "constraint/parents.h"
#include "constraint/validate.h"
#include "repl/repl.h"
#include "route/unique/probe.h"
#include "route/unique/unique.h"
#include "route/xact/call.h"

static ProcessUtility_hook_type next_utility;
static object_access_hook_type next_object_access;

/* While a schema change runs: its memory, and the constraints that it has made or marked valid. */
static MemoryContext change_context;
static List *new_constraints;

static bool validating;

bool
tippy_repeats_changes(void)
{
	return tippy_serving_peer() || (MyBgworkerEntry != NULL && strcmp(MyBgworkerEntry->bgw_library_name, "tippy") == 0);
}

bool
tippy_validating(void)
{
	return validating;
}

static void
note_keys(Oid table, Oid index)
{
	Relation rel = table_open(table, AccessShareLock);
	Relation keys = index_open(index, AccessShareLock);

	tippy_unique_note_table(rel, keys);
	index_close(keys, NoLock);
	table_close(rel, NoLock);
}

/* request := relation table, string index;  each part is a run of keys */
static void
serve_keys(StringInfo request, StringInfo reply)
{
	Oid table = tippy_wire_get_relation(request, AccessShareLock);
	TippyUniqueScope scope;
	StringInfoData run;

	tippy_unique_enter(&scope, TIPPY_UNIQUE_COLLECT);
	PG_TRY();
	{
		note_keys(table, tippy_lock_constraint_index(table, tippy_wire_get_string(request), false));
	}
	PG_FINALLY();
	{
		tippy_unique_leave(&scope);
	}
	PG_END_TRY();

	initStringInfo(&run);
	while (tippy_unique_take_keys(&scope, &run))
		tippy_call_send_part(&run);
}

static void
gather_keys(Oid table, Oid index)
{
	StringInfoData request;
	StringInfoData part;

	note_keys(table, index);
	initStringInfo(&request);
	tippy_wire_put_relation(&request, table);
	tippy_wire_put_string(&request, get_rel_name(index));
	foreach_node_id (node, tippy_map()->primaries & ~TIPPY_NODE_BIT(tippy_map()->self))
	{
		TippyExchange *exchange = tippy_call_start(node, "exclusion.keys", &request, NULL, 0);

		while (tippy_exchange_next(exchange, &part))
			if (part.cursor < part.len)
				tippy_unique_adopt_keys(&part);
		tippy_exchange_free(exchange);
	}
}

/* Like the build, this runs the index's expressions as their owner. */
static void
validate_exclusion(Relation rel, Oid index)
{
	TippyRoleScope owner;
	TippyUniqueScope scope;

	tippy_become_owner(&owner, rel->rd_rel->relowner);
	tippy_unique_enter(&scope, TIPPY_UNIQUE_CHECK);
	PG_TRY();
	{
		gather_keys(RelationGetRelid(rel), index);
	}
	PG_FINALLY();
	{
		tippy_unique_leave(&scope);
	}
	PG_END_TRY();
	tippy_unique_check(&scope);
	tippy_scope_end(&owner);
}

/* PostgreSQL's own query, an anti-join, reads all nodes like any other. */
static void
validate_foreign_key(Relation child, FormData_pg_constraint *constraint)
{
	Relation parent = table_open(constraint->confrelid, AccessShareLock);
	Trigger trigger = {.tgname = NameStr(constraint->conname),
					   .tgconstrrelid = constraint->confrelid,
					   .tgconstraint = constraint->oid};
	volatile bool checked = false;
	Oid user;
	int security;

	GetUserIdAndSecContext(&user, &security);
	SetUserIdAndSecContext(user, security | SECURITY_LOCAL_USERID_CHANGE | SECURITY_NOFORCE_RLS);
	validating = true;
	PG_TRY();
	{
		checked = RI_Initial_Check(&trigger, child, parent);
	}
	PG_FINALLY();
	{
		validating = false;
	}
	PG_END_TRY();
	SetUserIdAndSecContext(user, security);

	if (!checked)
		ereport(
			ERROR,
			(errcode(ERRCODE_INSUFFICIENT_PRIVILEGE),
			 errmsg("cannot validate foreign key \"%s\" without reading all rows of \"%s\"", trigger.tgname,
					RelationGetRelationName(parent)),
			 errdetail("In a cluster, validation needs SELECT on the key's columns, and no row security in the way."),
			 errhint("Add the key NOT VALID, and have a role that can read both tables validate it.")));
	table_close(parent, NoLock);
}

/* A key to a partitioned table has such a row for each partition, which only carries triggers. */
static bool
is_for_partition_of_parent(const FormData_pg_constraint *constraint)
{
	HeapTuple above = SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(constraint->conparentid));

	return HeapTupleIsValid(above) && ((Form_pg_constraint) GETSTRUCT(above))->confrelid != constraint->confrelid;
}

/* From version 18 on, a primary key may exclude too. */
static bool
excludes(Oid id)
{
	Relation index = index_open(id, AccessShareLock);
	bool result = index->rd_index->indisexclusion;

	index_close(index, NoLock);
	return result;
}

static void
validate(Oid constraint, bool creates_table)
{
	HeapTuple tuple = SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(constraint));
	Form_pg_constraint form = HeapTupleIsValid(tuple) ? (Form_pg_constraint) GETSTRUCT(tuple) : NULL;
	Relation rel;

	if (form == NULL || !OidIsValid(form->conindid) || !form->convalidated)
		return;
	rel = table_open(form->conrelid, AccessShareLock);
	if (rel->rd_rel->relkind == RELKIND_RELATION && tippy_is_shared_table(rel) &&
		!(creates_table && rel->rd_createSubid != InvalidSubTransactionId))
	{
		PushActiveSnapshot(GetTransactionSnapshot());
		if (form->contype == CONSTRAINT_FOREIGN && !is_for_partition_of_parent(form))
			validate_foreign_key(rel, form);
		else if (form->contype != CONSTRAINT_FOREIGN && excludes(form->conindid))
			validate_exclusion(rel, form->conindid);
		PopActiveSnapshot();
	}
	table_close(rel, NoLock);
}

/* When a constraint has just been altered, the catalog still shows it as it was. */
static void
watch_objects(ObjectAccessType access, Oid class, Oid object, int subid, void *arg)
{
	MemoryContext caller;
	HeapTuple before;

	if (next_object_access != NULL)
		next_object_access(access, class, object, subid, arg);
	if (change_context == NULL || class != ConstraintRelationId ||
		(access != OAT_POST_CREATE && access != OAT_POST_ALTER))
		return;

	before = access == OAT_POST_ALTER ? SearchSysCacheCopy1(CONSTROID, ObjectIdGetDatum(object)) : NULL;
	if (HeapTupleIsValid(before) && ((Form_pg_constraint) GETSTRUCT(before))->convalidated)
		return;
	caller = MemoryContextSwitchTo(change_context);
	new_constraints = list_append_unique_oid(new_constraints, object);
	MemoryContextSwitchTo(caller);
}

static void
process_utility(PlannedStmt *plan, const char *text, bool read_only, ProcessUtilityContext context,
				ParamListInfo params, QueryEnvironment *environment, DestReceiver *dest, QueryCompletion *completion)
{
	ProcessUtility_hook_type process = next_utility ? next_utility : standard_ProcessUtility;
	Node *statement = plan->utilityStmt;
	ListCell *cell;

	if (!tippy_in_cluster() || change_context != NULL || tippy_repeats_changes() || IsA(statement, ExecuteStmt) ||
		(GetCommandLogLevel(statement) != LOGSTMT_DDL && !IsA(statement, TruncateStmt)))
	{
		process(plan, text, read_only, context, params, environment, dest, completion);
		return;
	}

	change_context = CurrentMemoryContext;
	new_constraints = NIL;
	PG_TRY();
	{
		process(plan, text, read_only, context, params, environment, dest, completion);
		tippy_parents_forget();
		if (new_constraints != NIL)
			CommandCounterIncrement();
		foreach (cell, new_constraints)
			validate(lfirst_oid(cell), IsA(statement, CreateStmt));
	}
	PG_FINALLY();
	{
		change_context = NULL;
	}
	PG_END_TRY();
}

void
tippy_validate_init(void)
{
	tippy_call_register("exclusion.keys", serve_keys);
	next_utility = ProcessUtility_hook;
	ProcessUtility_hook = process_utility;
	next_object_access = object_access_hook;
	object_access_hook = watch_objects;
}
