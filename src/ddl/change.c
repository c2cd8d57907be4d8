/*
 * change.c
 *	  Run a statement that changes or drops shared objects on all nodes.
 *
 * It runs here first, so that its errors are the usual ones and its new needs
 * are known.  The peers then get those needs and the statement's text.  The
 * same text can mean something else there, so a peer checks that its names
 * stand for the same objects, and answers with the definitions that resulted.
 * Unless they are the same as here, the transaction fails.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "catalog/pg_class.h"
#include "catalog/pg_trigger.h"
#include "catalog/pg_type.h"
#include "commands/trigger.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "am/am.h"
#include "common/wire.h"
#include "ddl/internal.h"
#include "repl/repl.h"
#include "route/xact/call.h"

/* A table as it was before the statement. */
typedef struct Before
{
	Oid relid;
	const char *name;
	int columns;
	AttrNumber home;
	bool retypes_home; /* which may change its values */
} Before;

static bool
retypes_column(Node *statement, Oid relid, AttrNumber column)
{
	ListCell *cell;

	if (column == InvalidAttrNumber || !IsA(statement, AlterTableStmt))
		return false;
	foreach (cell, ((AlterTableStmt *) statement)->cmds)
	{
		AlterTableCmd *command = lfirst(cell);

		if (command->subtype == AT_AlterColumnType && get_attnum(relid, command->name) == column)
			return true;
	}
	return false;
}

static int
compare_names(const ListCell *a, const ListCell *b)
{
	return strcmp(((const Before *) lfirst(a))->name, ((const Before *) lfirst(b))->name);
}

/* The result is in the same order on all nodes. */
static List *
remember_tables(List *tables, Node *statement)
{
	List *befores = NIL;
	ListCell *cell;

	foreach (cell, tables)
	{
		Relation rel = table_open(lfirst_oid(cell), AccessShareLock);
		Before *before = palloc(sizeof(Before));

		*before = (Before){RelationGetRelid(rel), tippy_qualified_name(RelationGetRelid(rel)),
						   RelationGetNumberOfAttributes(rel), tippy_home_column(rel)};
		before->retypes_home = retypes_column(statement, before->relid, before->home);
		befores = lappend(befores, before);
		table_close(rel, AccessShareLock);
	}
	list_sort(befores, compare_names);
	return befores;
}

/* Check the tables that remain, and see to it that each row is the same on all its nodes. */
static void
compare_tables(List *befores, const TippyEffects *effects, StringInfo defaults)
{
	ListCell *cell;

	initStringInfo(defaults);
	foreach (cell, befores)
	{
		const Before *before = lfirst(cell);
		Relation rel = try_table_open(before->relid, AccessShareLock);

		if (rel == NULL)
			continue;
		if ((tippy_home_column(rel) != before->home || before->retypes_home) &&
			rel->rd_rel->relkind == RELKIND_RELATION && tippy_table_has_rows(rel))
			ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
							errmsg("cannot change the home column of table \"%s\" while it has rows",
								   RelationGetRelationName(rel)),
							errdetail("A table's first column of type tippy.key decides where its rows live."),
							errhint("Create a new table, and copy the rows with INSERT ... SELECT.")));
		table_close(rel, AccessShareLock);

		/* A rewrite gives each copy a value of its own, which the primary's must replace. */
		if (list_member_oid(effects->rewritten, before->relid))
			tippy_repl_resend_table(before->relid);
		else if (effects->rewritten == NIL)
			tippy_defaults_put(defaults, before->relid, before->columns);
	}
}

static int
compare_strings(const ListCell *a, const ListCell *b)
{
	return strcmp(lfirst(a), lfirst(b));
}

static char *
join_sorted(List *strings)
{
	StringInfoData text;
	ListCell *cell;

	list_sort(strings, compare_strings);
	initStringInfo(&text);
	foreach (cell, strings)
		appendStringInfoString(&text, lfirst(cell));
	return text.data;
}

static char *
describe_targets(const TippyDdl *ddl)
{
	List *lines = NIL;
	ListCell *cell;

	foreach (cell, ddl->targets)
		lines = lappend(lines, psprintf("%s\n", tippy_object_identity(lfirst(cell))));
	return join_sorted(lines);
}

static char *
describe_effects(const TippyEffects *effects, const Node *statement)
{
	List *texts = NIL;
	ListCell *cell;

	foreach (cell, effects->dropped)
		texts = lappend(texts, psprintf("DROP %s\n", (char *) lfirst(cell)));
	foreach (cell, effects->touched)
	{
		TippyRecipe *recipe = tippy_recipe(lfirst(cell));

		/* A query that was printed and parsed again may print in another way, so only a new one is compared. */
		if (tippy_is_view(&recipe->object) && !IsA(statement, ViewStmt))
			recipe->steps = list_delete_first(recipe->steps);
		texts = lappend(texts, tippy_recipe_text(recipe));
	}
	return join_sorted(texts);
}

/* A concurrent detach commits halfway, which a schema change cannot, and a shared table cannot be unlogged. */
static PlannedStmt *
adapt(const TippyUtility *utility)
{
	PlannedStmt *planned = copyObject(utility->statement);
	AlterTableStmt *statement = (AlterTableStmt *) planned->utilityStmt;
	ListCell *cell;

	if (!IsA(statement, AlterTableStmt))
		return planned;
	foreach (cell, statement->cmds)
	{
		AlterTableCmd *command = lfirst(cell);

		if (command->subtype == AT_DetachPartition && castNode(PartitionCmd, command->def)->concurrent)
		{
			if (!tippy_serving_peer())
				PreventInTransactionBlock(utility->context == PROCESS_UTILITY_TOPLEVEL,
										  "ALTER TABLE ... DETACH CONCURRENTLY");
			castNode(PartitionCmd, command->def)->concurrent = false;
		}
		else if (command->subtype == AT_SetUnLogged && statement->objtype == OBJECT_TABLE)
		{
			tippy_stay_logged();
			statement->cmds = foreach_delete_current(statement->cmds, cell);
		}
	}
	return planned;
}

/* What every node does. */
static void
perform(const TippyUtility *utility, const TippyDdl *ddl, TippyEffects *effects)
{
	TippyUtility adapted = *utility;
	ListCell *cell;

	/* DROP may name one. */
	if (!IsA(utility->statement->utilityStmt, DropStmt))
		tippy_sweep_leftovers(ddl);

	adapted.statement = adapt(utility);
	tippy_run_watched(&adapted, TIPPY_WATCH_COLLECT, effects);
	CommandCounterIncrement();

	/* Every node makes the sequence of a new serial column. */
	foreach (cell, effects->created)
	{
		tippy_register_object(lfirst(cell), false);
		effects->touched = tippy_objects_add(effects->touched, lfirst(cell));
	}

	/* The object access hook does not hear of every change. */
	foreach (cell, ddl->targets)
		if (tippy_object_exists(lfirst(cell)))
			effects->touched = tippy_objects_add(effects->touched, lfirst(cell));
	tippy_repl_mark_schema_change();
}

/*
 * request := header sql count:int32 position:int32... targets script defaults
 * reply   := effects defaults
 */
static void
put_request(StringInfo request, const TippyUtility *utility, const TippyDdl *ddl, const char *targets, List *script)
{
	ListCell *cell;

	tippy_ddl_start_request(request, ddl);
	tippy_wire_put_string(request, tippy_statement_text(utility));
	pq_sendint32(request, list_length(ddl->positions));
	foreach (cell, ddl->positions)
		pq_sendint32(request, lfirst_int(cell));
	tippy_wire_put_string(request, targets);
	tippy_script_put(request, script);
}

static void
check_targets(const TippyDdl *ddl, const char *expected)
{
	char *found = describe_targets(ddl);

	if (strcmp(found, expected) != 0)
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("the statement does not name the same objects on all nodes"),
				 errdetail("On its first node it names %s, and here %s.", tippy_first_difference(expected, found),
						   tippy_first_difference(found, expected)),
				 errhint("Qualify the names with their schemas, and give the role the same rights on every node.")));
}

static void
serve_change(StringInfo request, StringInfo reply)
{
	int level = tippy_ddl_accept_request(request);
	TippyUtility utility = {.context = PROCESS_UTILITY_QUERY, .dest = None_Receiver};
	TippyEffects effects = {0};
	List *positions = NIL;
	StringInfoData defaults;
	Node *statement;
	List *restorers;
	List *befores;
	TippyDdl ddl;

	/* The first node has fired the event triggers, and checked a function's body. */
	tippy_set_local("session_replication_role", "replica");
	tippy_set_local("check_function_bodies", "off");

	utility.text = tippy_wire_get_string(request);
	utility.statement = tippy_sql_parse(utility.text);
	statement = utility.statement->utilityStmt;
	for (uint32 count = pq_getmsgint(request, 4); count > 0; count--)
		positions = lappend_int(positions, (int) pq_getmsgint(request, 4));

	tippy_ddl_narrow(statement, positions);
	tippy_ddl_classify(statement, &ddl);
	check_targets(&ddl, tippy_wire_get_string(request));
	tippy_script_replay(tippy_script_get(request), false);
	restorers = tippy_defaults_pin(request, statement);

	befores = remember_tables(ddl.tables, statement);
	PushActiveSnapshot(GetTransactionSnapshot());
	perform(&utility, &ddl, &effects);
	PopActiveSnapshot();
	tippy_defaults_restore(restorers);
	compare_tables(befores, &effects, &defaults);

	tippy_wire_put_string(reply, describe_effects(&effects, statement));
	appendBinaryStringInfo(reply, defaults.data, defaults.len);
	AtEOXact_GUC(true, level);
}

static void
check_reply(TippyNodeId node, StringInfo reply, const char *ours, const StringInfoData *defaults)
{
	const char *theirs = tippy_wire_get_string(reply);
	const char *name = NameStr(tippy_map()->nodes[node].name);

	if (!tippy_texts_agree(ours, theirs))
		ereport(ERROR,
				(errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
				 errmsg("the statement has another effect on node \"%s\"", name),
				 errdetail("Here: %s\nThere: %s", tippy_first_difference(ours, theirs),
						   tippy_first_difference(theirs, ours)),
				 errhint("Name indexes and constraints, qualify names with their schemas, and avoid literals such as "
						 "'now'.")));

	if (reply->len - reply->cursor != defaults->len ||
		memcmp(reply->data + reply->cursor, defaults->data, defaults->len) != 0)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("the new column's default has another value on node \"%s\"", name),
						errhint("Add the column without a default, and fill it with UPDATE.")));
}

/*
 * TRUNCATE's triggers fire on this node.  Those before it must find all rows,
 * and those after it none, so for the latter the peers go first.
 */
static bool
peers_go_first(const Node *statement, const TippyDdl *ddl)
{
	bool before = false;
	bool after = false;
	ListCell *cell;

	if (!IsA(statement, TruncateStmt) || SessionReplicationRole == SESSION_REPLICATION_ROLE_REPLICA)
		return false;
	foreach (cell, ddl->locks)
	{
		Relation rel = table_open(((const TippyTableLock *) lfirst(cell))->relid, NoLock);

		for (int i = 0; rel->trigdesc != NULL && i < rel->trigdesc->numtriggers; i++)
		{
			const Trigger *trigger = &rel->trigdesc->triggers[i];

			if (TRIGGER_FOR_TRUNCATE(trigger->tgtype) && trigger->tgenabled != TRIGGER_DISABLED)
				*(TRIGGER_FOR_BEFORE(trigger->tgtype) ? &before : &after) = true;
		}
		table_close(rel, NoLock);
	}
	if (before && after)
		tippy_refuse("TRUNCATE with triggers both before and after it", "Disable one of the triggers, or use DELETE.");
	return after;
}

void
tippy_change_everywhere(const TippyUtility *utility, const TippyDdl *ddl)
{
	char *targets = describe_targets(ddl);
	List *befores = remember_tables(ddl->tables, utility->statement->utilityStmt);
	StringInfoData replies[TIPPY_MAX_NODES];
	TippyEffects effects = {0};
	StringInfoData defaults;
	StringInfoData request;
	List *script;
	char *outcome;
	bool peers_first = peers_go_first(utility->statement->utilityStmt, ddl);
	ListCell *cell;

	if (peers_first)
	{
		put_request(&request, utility, ddl, targets, NIL);
		tippy_call(ddl->peers, "ddl.change", &request, replies);
	}
	perform(utility, ddl, &effects);
	script = tippy_script_for(effects.touched, TIPPY_HAS_ALL_SHARED);
	tippy_script_register(script);
	foreach (cell, effects.touched)
	{
		const ObjectAddress *whole = lfirst(cell);

		if (whole->classId == RelationRelationId)
			tippy_check_table(whole->objectId);
		else if (whole->classId == TypeRelationId)
		{
			ListCell *user;

			foreach (user, ddl->tables)
				tippy_check_table(lfirst_oid(user));
		}
	}
	compare_tables(befores, &effects, &defaults);
	outcome = describe_effects(&effects, utility->statement->utilityStmt);

	if (!peers_first)
	{
		put_request(&request, utility, ddl, targets, script);
		appendBinaryStringInfo(&request, defaults.data, defaults.len);
		tippy_call(ddl->peers, "ddl.change", &request, replies);
	}
	foreach_node_id (node, ddl->peers)
		check_reply(node, &replies[node], outcome, &defaults);

	foreach (cell, effects.indexes)
		tippy_check_new_index(lfirst_oid(cell), ddl->peers);
	tippy_matview_fill(script);
	tippy_follow_keys(script, effects.touched, utility->statement->utilityStmt);
}

void
tippy_change_init(void)
{
	tippy_call_register("ddl.change", serve_change);
}
