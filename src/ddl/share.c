/*
 * share.c
 *	  Give all nodes an object that this one has.
 *
 * Only a table says by its access method whether it is meant for all nodes.  Any
 * other object is created here, and then shared if it belongs with something
 * shared, or if tippy is the default access method: an application that sets that
 * expects one database.  What cannot be shared simply stays here.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "catalog/pg_proc.h"
#include "commands/extension.h"
#include "utils/guc.h"

#include "ddl/internal.h"
#include "repl/repl.h"
#include "route/xact/call.h"
#include "sequence/sequence.h"

/* request := header script */
static void
serve_create(StringInfo request, StringInfo reply)
{
	int level = tippy_ddl_accept_request(request);

	tippy_script_replay(tippy_script_get(request), false);
	tippy_repl_mark_schema_change();
	AtEOXact_GUC(true, level);
}

/* Have sequences and home columns follow what every node has done: a script, and a change of some wholes. */
void
tippy_follow_keys(List *script, List *wholes, Node *statement)
{
	List *relids = NIL;
	ListCell *cell;

	wholes = list_copy(wholes);
	foreach (cell, script)
		wholes = lappend(wholes, &((TippyRecipe *) lfirst(cell))->object);
	foreach (cell, wholes)
		if (((ObjectAddress *) lfirst(cell))->classId == RelationRelationId)
			relids = lappend_oid(relids, ((ObjectAddress *) lfirst(cell))->objectId);
	tippy_sequences_follow(relids, statement);
}

/* The caller holds the schema lock. */
void
tippy_send_script(List *script, const TippyDdl *ddl)
{
	StringInfoData request;

	tippy_script_register(script);
	tippy_ddl_start_request(&request, ddl);
	tippy_script_put(&request, script);
	tippy_call(ddl->peers, "ddl.create", &request, NULL);
	tippy_repl_mark_schema_change();
	tippy_matview_fill(script);
	tippy_follow_keys(script, NIL, NULL);
}

/* Likewise. */
void
tippy_share(List *wholes, const TippyDdl *ddl)
{
	tippy_send_script(tippy_script_for(wholes, TIPPY_HAS_OTHER_SHARED), ddl);
}

static bool
is_wanted(ObjectAddress *whole)
{
	if (!tippy_object_exists(whole) || !tippy_can_share(whole))
		return false;
	if (tippy_names_tippy(NULL) || (whole->classId == RelationRelationId && tippy_needs_shared_relation(whole)))
		return true;
	return tippy_sql_rows("SELECT FROM tippy.is_mentioned($2::oid, $1) AS found WHERE found", whole->objectId,
						  psprintf("%u", whole->classId)) != NIL;
}

static List *
keep_wanted(List *wholes)
{
	List *wanted = NIL;
	ListCell *cell;

	foreach (cell, wholes)
		if (is_wanted(lfirst(cell)))
			wanted = lappend(wanted, lfirst(cell));
	return wanted;
}

void
tippy_run_and_offer(const TippyUtility *utility)
{
	TippyUtility adapted = *utility;
	TippyEffects effects = {0};
	TippyDdl ddl = {0};
	List *wanted;

	/* Every node has all the rows of a materialized view, which tippy would divide among them. */
	if (IsA(utility->statement->utilityStmt, CreateTableAsStmt))
	{
		IntoClause *into;

		adapted.statement = copyObject(utility->statement);
		into = ((CreateTableAsStmt *) adapted.statement->utilityStmt)->into;
		if (tippy_names_tippy(into->accessMethod))
			into->accessMethod = "heap";
	}

	tippy_run_watched(&adapted, TIPPY_WATCH_REFUSE, &effects);
	if (creating_extension || tippy_serving_peer() || !OidIsValid(tippy_registry_relid()))
		return;

	wanted = keep_wanted(effects.local);
	if (wanted == NIL)
		return;
	tippy_ddl_lock(NULL, &ddl);
	tippy_share(keep_wanted(wanted), &ddl);
}

void
tippy_share_init(void)
{
	tippy_call_register("ddl.create", serve_create);
}
