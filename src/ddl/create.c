/*
 * create.c
 *	  Create a table on all nodes.
 *
 * The statement runs here alone, and the peers get the table that came of it.
 * So LIKE, AS, default privileges and PostgreSQL's choice of names all work as
 * on one server, even when they draw on objects that only this node has.
 */
#include "postgres.h"

#include "catalog/pg_class.h"
#include "executor/tstoreReceiver.h"
#include "miscadmin.h"
#include "utils/guc.h"
#include "utils/lsyscache.h"
#include "utils/ruleutils.h"

#include "ddl/internal.h"

/* Returns InvalidOid if no shared table came of it, as when it existed and the statement allowed that. */
static Oid
create_and_send(const TippyUtility *utility, const TippyDdl *ddl)
{
	TippyEffects effects = {0};
	ListCell *cell;

	tippy_run_watched(utility, TIPPY_WATCH_COLLECT, &effects);
	foreach (cell, effects.created)
	{
		Oid relid = ((ObjectAddress *) lfirst(cell))->objectId;

		if (get_rel_relkind(relid) == RELKIND_SEQUENCE)
			continue;
		tippy_share(effects.created, ddl);
		tippy_note_fenced(relid, AccessExclusiveLock);
		return relid;
	}
	if (effects.touched != NIL)
		tippy_refuse_mixed_family();
	return InvalidOid;
}

/* A child of a shared table is one too, whatever the default access method. */
static void
create_table(const TippyUtility *utility, const TippyDdl *ddl)
{
	CreateStmt *statement = castNode(CreateStmt, utility->statement->utilityStmt);

	if (statement->partspec == NULL)
		statement->accessMethod = "tippy";
	create_and_send(utility, ddl);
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

/* Run a query now, and return one that gives its rows again.  Call within SPI_connect(). */
static const char *
set_aside(const char *query, Oid relid, SPIExecuteOptions options, Tuplestorestate *rows)
{
	EphemeralNamedRelation result = palloc0(sizeof(EphemeralNamedRelationData));

	options.dest = CreateDestReceiver(DestTuplestore);
	SetTuplestoreDestReceiverParams(options.dest, rows, CurrentMemoryContext, true, NULL, NULL);
	if (SPI_execute_extended(query, &options) < 0)
		elog(ERROR, "could not run the query of the new table");

	result->md = (EphemeralNamedRelationMetadataData){.name = "tippy_rows",
													  .reliddesc = relid,
													  .enrtype = ENR_NAMED_TUPLESTORE,
													  .enrtuples = (double) tuplestore_tuple_count(rows)};
	result->reldata = rows;
	SPI_register_relation(result);
	return "TABLE tippy_rows";
}

/* Fill a new table as INSERT does, so that each row goes to its home.  A query that writes cannot be part of that. */
static uint64
fill(Oid relid, const char *query, bool writes, ParamListInfo params)
{
	SPIExecuteOptions options = {.params = copyParamList(params)};
	Tuplestorestate *rows = tuplestore_begin_heap(false, false, work_mem);
	uint64 count;

	SPI_connect();
	if (writes)
		query = set_aside(query, relid, options, rows);
	if (SPI_execute_extended(psprintf("INSERT INTO %s %s", tippy_qualified_name(relid), query), &options) !=
		SPI_OK_INSERT)
		elog(ERROR, "could not fill the new table");
	count = SPI_processed;
	SPI_finish();
	tuplestore_end(rows);
	return count;
}

static void
create_from_query(const TippyUtility *utility, const TippyDdl *ddl)
{
	CreateTableAsStmt *statement = castNode(CreateTableAsStmt, utility->statement->utilityStmt);
	Query *query;
	char *sql;
	bool writes;
	Oid relid;

	statement->into->skipData = true;
	query = castNode(Query, statement->query);
	if (query->commandType != CMD_SELECT)
		tippy_refuse("CREATE TABLE AS EXECUTE", "Write the query itself after AS.");

	sql = query_text(query);
	writes = query->hasModifyingCTE;

	relid = create_and_send(utility, ddl);
	if (OidIsValid(relid))
	{
		uint64 count = fill(relid, sql, writes, utility->params);

		if (utility->completion != NULL)
			SetQueryCompletion(utility->completion, CMDTAG_SELECT, count);
	}
}

void
tippy_create_everywhere(const TippyUtility *utility, const TippyDdl *ddl)
{
	TippyUtility copy = *utility;
	Node *statement;
	RangeVar *name;

	if (IsA(utility->statement->utilityStmt, AlterTableStmt))
	{
		tippy_convert(utility, ddl);
		return;
	}

	/* All that follows may edit the statement. */
	copy.statement = copyObject(utility->statement);
	statement = copy.statement->utilityStmt;
	name = IsA(statement, CreateStmt) ? ((CreateStmt *) statement)->relation :
										castNode(CreateTableAsStmt, statement)->into->rel;
	if (name->relpersistence == RELPERSISTENCE_UNLOGGED)
	{
		tippy_stay_logged();
		name->relpersistence = RELPERSISTENCE_PERMANENT;
	}

	if (IsA(statement, CreateStmt))
		create_table(&copy, ddl);
	else if (((CreateTableAsStmt *) statement)->into->skipData)
		create_and_send(&copy, ddl);
	else
		create_from_query(&copy, ddl);
}
