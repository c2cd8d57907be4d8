/*
 * sql.c
 *	  Write and run definitions so that they mean the same on every node.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_type.h"
#include "miscadmin.h"
#include "parser/analyze.h"
#include "parser/parser.h"
#include "utils/builtins.h"
#include "utils/guc.h"
#include "utils/memutils.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"

#include "ddl/internal.h"

/* Everything that bears on how a definition is printed, or on what its text means. */
static const char *const fixed_settings[][2] = {
	{"search_path", "pg_catalog, pg_temp"},
	{"DateStyle", "ISO, MDY"},
	{"IntervalStyle", "postgres"},
	{"TimeZone", "GMT"},
	{"extra_float_digits", "3"},
	{"bytea_output", "hex"},
	{"lc_monetary", "C"},
	{"array_nulls", "on"},
	{"xmloption", "content"},
	{"standard_conforming_strings", "on"},
	{"quote_all_identifiers", "off"},
	{"transform_null_equals", "off"},
	{"check_function_bodies", "off"},
	{"default_tablespace", ""},
	{"client_min_messages", "error"},
	{"jit", "off"},
};

typedef struct KeptPlan
{
	const char *query;
	SPIPlanPtr plan;
} KeptPlan;

static List *kept_plans;

/* Change a setting until the caller leaves its level of NewGUCNestLevel(). */
void
tippy_set_local(const char *name, const char *value)
{
	set_config_option(name, value, PGC_SUSET, PGC_S_SESSION, GUC_ACTION_SAVE, true, 0, false);
}

/* Switch to a role and to the fixed settings, until tippy_scope_end(). */
void
tippy_sql_begin(TippyRoleScope *scope, Oid role)
{
	GetUserIdAndSecContext(&scope->user, &scope->security);
	SetUserIdAndSecContext(role, scope->security | SECURITY_LOCAL_USERID_CHANGE | SECURITY_RESTRICTED_OPERATION);
	scope->settings = NewGUCNestLevel();
	for (size_t i = 0; i < lengthof(fixed_settings); i++)
		tippy_set_local(fixed_settings[i][0], fixed_settings[i][1]);
}

static SPIPlanPtr
plan_for(const char *query)
{
	Oid types[] = {OIDOID, TEXTOID};
	MemoryContext caller;
	SPIPlanPtr plan;
	KeptPlan *kept;
	ListCell *cell;

	foreach (cell, kept_plans)
	{
		kept = lfirst(cell);
		if (kept->query == query)
			return kept->plan;
	}

	plan = SPI_prepare_cursor(query, lengthof(types), types, CURSOR_OPT_GENERIC_PLAN);
	if (plan == NULL || SPI_keepplan(plan) != 0)
		elog(ERROR, "could not prepare \"%s\"", query);

	caller = MemoryContextSwitchTo(TopMemoryContext);
	kept = palloc(sizeof(KeptPlan));
	*kept = (KeptPlan){query, plan};
	kept_plans = lappend(kept_plans, kept);
	MemoryContextSwitchTo(caller);
	return plan;
}

/*
 * Run one of our own queries, a string constant, on the catalogs as they are
 * now.  "oid" is its $1 and "string" its $2.  Each row is a List of strings.
 */
List *
tippy_sql_rows(const char *query, Oid oid, const char *string)
{
	Datum arguments[] = {ObjectIdGetDatum(oid), CStringGetTextDatum(string != NULL ? string : "")};
	MemoryContext caller = CurrentMemoryContext;
	TippyRoleScope scope;
	List *rows = NIL;

	CommandCounterIncrement();
	tippy_sql_begin(&scope, BOOTSTRAP_SUPERUSERID);
	SPI_connect();
	if (SPI_execute_snapshot(plan_for(query), arguments, NULL, GetLatestSnapshot(), InvalidSnapshot, true, false, 0) !=
		SPI_OK_SELECT)
		elog(ERROR, "could not run \"%s\"", query);

	MemoryContextSwitchTo(caller);
	for (uint64 i = 0; i < SPI_processed; i++)
	{
		List *row = NIL;

		for (int column = 1; column <= SPI_tuptable->tupdesc->natts; column++)
			row = lappend(row, SPI_getvalue(SPI_tuptable->vals[i], SPI_tuptable->tupdesc, column));
		rows = lappend(rows, row);
	}
	SPI_finish();
	tippy_scope_end(&scope);
	return rows;
}

/* The same, for a query that returns one column of OIDs. */
List *
tippy_sql_oids(const char *query, Oid oid, const char *string)
{
	List *oids = NIL;
	ListCell *cell;

	foreach (cell, tippy_sql_rows(query, oid, string))
		oids = lappend_oid(oids, atooid(linitial((List *) lfirst(cell))));
	return oids;
}

/* Parse exactly one statement, and wrap it as the planner wraps a utility statement. */
PlannedStmt *
tippy_sql_parse(const char *sql)
{
	List *parsed = raw_parser(sql, RAW_PARSE_DEFAULT);
	PlannedStmt *planned = makeNode(PlannedStmt);

	if (list_length(parsed) != 1)
		elog(ERROR, "expected one statement in \"%s\"", sql);
	planned->commandType = CMD_UTILITY;
	planned->utilityStmt = linitial_node(RawStmt, parsed)->stmt;
	return planned;
}

/* A script adds checks only to empty tables.  Validating one would inline functions, whose tables may not exist yet. */
static void
trust_checks(Node *statement)
{
	AlterTableCmd *command = IsA(statement, AlterTableStmt) ? linitial(((AlterTableStmt *) statement)->cmds) : NULL;

	if (command != NULL && command->subtype == AT_AddConstraint &&
		castNode(Constraint, command->def)->contype == CONSTR_CHECK)
		castNode(Constraint, command->def)->skip_validation = true;
}

/* Run a statement that another node wrote, on this node alone.  Call within a scope. */
void
tippy_sql_run(const char *sql)
{
	TippyUtility utility = {
		.statement = tippy_sql_parse(sql), .text = sql, .context = PROCESS_UTILITY_QUERY, .dest = None_Receiver};

	PushActiveSnapshot(GetLatestSnapshot());
	trust_checks(utility.statement->utilityStmt);

	/* No other statement of a script needs to be analyzed first. */
	if (IsA(utility.statement->utilityStmt, CreateTableAsStmt))
	{
		RawStmt *raw = makeNode(RawStmt);

		raw->stmt = utility.statement->utilityStmt;
		utility.statement->utilityStmt = parse_analyze_fixedparams(raw, sql, NULL, 0, NULL)->utilityStmt;
	}

	if (IsA(utility.statement->utilityStmt, SelectStmt))
	{
		SPI_connect();
		SPI_execute(sql, false, 0);
		SPI_finish();
	}
	else
		tippy_run_watched(&utility, TIPPY_WATCH_IGNORE, NULL);
	PopActiveSnapshot();
	CommandCounterIncrement();
}
