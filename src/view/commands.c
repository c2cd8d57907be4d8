/*
 * commands.c
 *	  The SQL functions that take the name of a view.
 */
#include "postgres.h"

#include "catalog/namespace.h"
#include "executor/spi.h"
#include "tcop/tcopprot.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/varlena.h"

#include "view/catalog.h"
#include "view/definition.h"
#include "view/wait.h"

PG_FUNCTION_INFO_V1(tippy_create_view);
PG_FUNCTION_INFO_V1(tippy_drop_view);
PG_FUNCTION_INFO_V1(tippy_wait_for_view);

static RangeVar *
parse_name(text *name)
{
	return makeRangeVarFromNameList(textToQualifiedNameList(name));
}

static Oid
find_view(text *name)
{
	RangeVar *parsed = parse_name(name);
	Oid view = RangeVarGetRelid(parsed, NoLock, false);

	if (!tippy_is_view_relation(view))
		ereport(ERROR, (errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("\"%s\" is not a tippy view", parsed->relname),
						errhint("tippy.views lists them.")));
	return view;
}

static void
run_command(const char *command)
{
	SPI_connect();
	if (SPI_execute(command, false, 0) < 0)
		elog(ERROR, "could not run \"%s\"", command);
	SPI_finish();
}

/* The text of the one SELECT that a string holds, without a semicolon. */
static char *
sole_select(const char *query)
{
	List *statements = pg_parse_query(query);
	RawStmt *statement = list_length(statements) == 1 ? linitial_node(RawStmt, statements) : NULL;

	if (statement == NULL || !IsA(statement->stmt, SelectStmt) || ((SelectStmt *) statement->stmt)->intoClause != NULL)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("a view's query must be one SELECT statement")));
	query += statement->stmt_location;
	return statement->stmt_len > 0 ? pnstrdup(query, statement->stmt_len) : pstrdup(query);
}

Datum
tippy_create_view(PG_FUNCTION_ARGS)
{
	RangeVar *name = parse_name(PG_GETARG_TEXT_PP(0));
	char *query = sole_select(text_to_cstring(PG_GETARG_TEXT_PP(1)));
	char *qualified = quote_qualified_identifier(get_namespace_name(RangeVarGetCreationNamespace(name)), name->relname);

	run_command(
		psprintf("CREATE MATERIALIZED VIEW %s USING " TIPPY_VIEW_METHOD " AS\n%s\nWITH NO DATA", qualified, query));
	tippy_view_check_shared(get_relname_relid(name->relname, RangeVarGetCreationNamespace(name)));
	run_command(psprintf("CREATE INDEX ON %s USING btree (tippy.view_row_hash(%s.*))", qualified,
						 quote_identifier(name->relname)));
	PG_RETURN_VOID();
}

Datum
tippy_drop_view(PG_FUNCTION_ARGS)
{
	Oid view = find_view(PG_GETARG_TEXT_PP(0));

	run_command(psprintf("DROP MATERIALIZED VIEW %s",
						 quote_qualified_identifier(get_namespace_name(get_rel_namespace(view)), get_rel_name(view))));
	PG_RETURN_VOID();
}

Datum
tippy_wait_for_view(PG_FUNCTION_ARGS)
{
	Oid view = find_view(PG_GETARG_TEXT_PP(0));
	float8 seconds =
		DatumGetFloat8(DirectFunctionCall2(interval_part, CStringGetTextDatum("epoch"), PG_GETARG_DATUM(1)));

	if (seconds < 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("timeout must not be negative")));
	tippy_view_wait(view, (int64) (Min(seconds, INT_MAX) * 1000));
	PG_RETURN_VOID();
}
