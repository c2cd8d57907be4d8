/*
 * create.c
 *	  Create a table on all nodes.
 *
 * The statement runs here alone, and the peers get the table that came of it.
 * So LIKE, AS, default privileges and PostgreSQL's choice of names all work as
 * on one server, even when they draw on objects that only this node has.
 */
#include "postgres.h"

#include "access/table.h"
#include "storage/bufmgr.h"
#include "utils/guc.h"
#include "utils/ruleutils.h"

#include "am/am.h"
#include "ddl/internal.h"
#include "repl/repl.h"
#include "route/call.h"

/* request := header script */
static void
serve_create(StringInfo request, StringInfo reply)
{
	int level = tippy_ddl_accept_request(request);

	tippy_script_replay(tippy_script_get(request), false);
	tippy_repl_mark_schema_change();
	AtEOXact_GUC(true, level);
}

/* Returns InvalidOid if the table existed, and the statement allowed that. */
static Oid
create_and_send(const TippyUtility *utility, const TippyDdl *ddl)
{
	TippyEffects effects = {0};
	StringInfoData request;
	List *script;
	Oid relid;

	tippy_run_watched(utility, TIPPY_WATCH_COLLECT, &effects);
	if (effects.touched == NIL)
		return InvalidOid;
	if (list_length(effects.touched) > 1)
		elog(ERROR, "creating a table changed other shared objects");
	relid = ((ObjectAddress *) linitial(effects.touched))->objectId;

	tippy_check_table(relid);
	script = tippy_script_for(effects.touched, TIPPY_HAS_OTHER_SHARED);
	tippy_script_register(script);

	tippy_ddl_start_request(&request, ddl);
	tippy_script_put(&request, script);
	tippy_call(ddl->peers, "ddl.create", &request, NULL);
	tippy_repl_mark_schema_change();
	tippy_note_fenced(relid, AccessExclusiveLock);
	return relid;
}

/* Text that means the same in this session, even if the new table hides one that it reads. */
static char *
query_text(const Query *query)
{
	int level = NewGUCNestLevel();
	char *sql;

	tippy_set_local("search_path", "pg_catalog");
	tippy_set_local("DateStyle", "ISO");
	tippy_set_local("extra_float_digits", "3");
	sql = pg_get_querydef(copyObjectImpl(query), false);
	AtEOXact_GUC(true, level);
	return sql;
}

/* Fill a new table as INSERT does, so that each row goes to its home. */
static uint64
fill(Oid relid, const char *query, ParamListInfo params)
{
	SPIExecuteOptions options = {.params = copyParamList(params)};
	uint64 count;

	SPI_connect();
	if (SPI_execute_extended(psprintf("INSERT INTO %s %s", tippy_qualified_name(relid), query), &options) !=
		SPI_OK_INSERT)
		elog(ERROR, "could not fill the new table");
	count = SPI_processed;
	SPI_finish();
	return count;
}

static void
create_from_query(const TippyUtility *utility, const TippyDdl *ddl)
{
	TippyUtility without_data = *utility;
	CreateTableAsStmt *statement;
	Query *query;
	char *sql;
	Oid relid;

	without_data.statement = copyObject(utility->statement);
	statement = castNode(CreateTableAsStmt, without_data.statement->utilityStmt);
	statement->into->skipData = true;
	query = castNode(Query, statement->query);
	if (query->commandType != CMD_SELECT)
		tippy_refuse("CREATE TABLE AS EXECUTE", "Write the query itself after AS.");

	sql = query_text(query);

	relid = create_and_send(&without_data, ddl);
	if (OidIsValid(relid))
	{
		uint64 count = fill(relid, sql, utility->params);

		if (utility->completion != NULL)
			SetQueryCompletion(utility->completion, CMDTAG_SELECT, count);
	}
}

/* The rows stay where they are, and the followers are sent them whole. */
static void
convert(const TippyUtility *utility, const TippyDdl *ddl)
{
	Oid relid = create_and_send(utility, ddl);
	Relation rel = table_open(relid, NoLock);

	if (tippy_home_column(rel) != InvalidAttrNumber && RelationGetNumberOfBlocks(rel) > 0)
		tippy_refuse("SET ACCESS METHOD for a table that has rows and a column of type tippy.key",
					 "Create a new table, and copy the rows to their homes with INSERT ... SELECT.");
	tippy_locate_rows(rel);
	table_close(rel, NoLock);
	tippy_repl_resend_table(relid);
}

void
tippy_create_everywhere(const TippyUtility *utility, const TippyDdl *ddl)
{
	Node *statement = utility->statement->utilityStmt;

	if (IsA(statement, AlterTableStmt))
		convert(utility, ddl);
	else if (IsA(statement, CreateTableAsStmt) && !((CreateTableAsStmt *) statement)->into->skipData)
		create_from_query(utility, ddl);
	else
		create_and_send(utility, ddl);
}

void
tippy_create_init(void)
{
	tippy_call_register("ddl.create", serve_create);
}
