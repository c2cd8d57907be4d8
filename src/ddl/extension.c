/*
 * extension.c
 *	  Create an extension on all nodes, when tippy is the default access method.
 *
 * An extension stays each node's own: it is updated and dropped there, and a
 * joining node needs it beforehand.  This only spares a migration the error.
 */
#include "postgres.h"

#include "utils/guc.h"
#include "utils/snapmgr.h"

#include "common/wire.h"
#include "ddl/internal.h"
#include "route/xact/call.h"

/* Every node runs the script and fills its tables, so those are not to be shared. */
static void
run_with_heap(const TippyUtility *utility)
{
	int level = NewGUCNestLevel();

	if (tippy_names_tippy(NULL))
		tippy_set_local("default_table_access_method", "heap");
	tippy_run_watched(utility, TIPPY_WATCH_REFUSE, NULL);
	AtEOXact_GUC(true, level);
}

/* request := header sql */
static void
serve_extension(StringInfo request, StringInfo reply)
{
	int level = tippy_ddl_accept_request(request);
	TippyUtility utility = {
		.text = tippy_wire_get_string(request), .context = PROCESS_UTILITY_QUERY, .dest = None_Receiver};

	utility.statement = tippy_sql_parse(utility.text);
	castNode(CreateExtensionStmt, utility.statement->utilityStmt)->if_not_exists = true;

	/* The first node has fired the event triggers. */
	tippy_set_local("session_replication_role", "replica");
	PushActiveSnapshot(GetTransactionSnapshot());
	run_with_heap(&utility);
	PopActiveSnapshot();
	AtEOXact_GUC(true, level);
}

/* A node that is joining may be waiting for this very extension. */
static bool
is_admitted(void)
{
	const TippyMap *map = tippy_map();

	return map->self != TIPPY_NO_NODE && (map->primaries & TIPPY_NODE_BIT(map->self)) != 0;
}

void
tippy_run_extension_script(const TippyUtility *utility)
{
	Node *statement = utility->statement->utilityStmt;
	StringInfoData request;
	TippyDdl ddl = {0};

	run_with_heap(utility);
	if (!IsA(statement, CreateExtensionStmt) || strcmp(((CreateExtensionStmt *) statement)->extname, "tippy") == 0 ||
		!tippy_names_tippy(NULL) || !is_admitted())
		return;

	tippy_ddl_lock(NULL, &ddl);
	tippy_ddl_start_request(&request, &ddl);
	tippy_wire_put_string(&request, tippy_statement_text(utility));
	tippy_call(ddl.peers, "ddl.extension", &request, NULL);
}

void
tippy_extension_init(void)
{
	tippy_call_register("ddl.extension", serve_extension);
}
