/*
 * commands.c
 *	  The SQL functions on views.
 */
#include "postgres.h"

#include "access/table.h"
#include "access/xact.h"
#include "access/xlog.h"
#include "catalog/namespace.h"
#include "catalog/pg_authid.h"
#include "executor/spi.h"
#include "funcapi.h"
#include "miscadmin.h"
#include "tcop/tcopprot.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/inval.h"
#include "utils/lsyscache.h"
#include "utils/rel.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"
#include "utils/varlena.h"

#include "cluster/monotonic.h"
#include "common/compat.h"
#include "common/waits.h"
#include "view/definition.h"
#include "view/feed.h"
#include "view/shared.h"
#include "view/state.h"

#define RECHECK_MS 500
#define HIDDEN_ERROR "only the view's owner may see why"

enum
{
	COLUMN_VIEW,
	COLUMN_STATE,
	COLUMN_LAG,
	COLUMN_ERROR,
	COLUMNS
};

PG_FUNCTION_INFO_V1(tippy_create_view);
PG_FUNCTION_INFO_V1(tippy_drop_view);
PG_FUNCTION_INFO_V1(tippy_wait_for_view);
PG_FUNCTION_INFO_V1(tippy_view_states);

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

/* Its "view" is invalid if no worker has taken it up. */
static TippyViewStatus
read_status(Oid view)
{
	TippyViewStatus status = {InvalidOid};
	TippyViewSlot *slot;

	LWLockAcquire(tippy_views_lock, LW_SHARED);
	slot = tippy_views_slot(MyDatabaseId);
	for (int i = 0; slot != NULL && i < TIPPY_MAX_VIEWS; i++)
		if (slot->statuses[i].view == view)
			status = slot->statuses[i];
	LWLockRelease(tippy_views_lock);
	return status;
}

/* An error can quote a row. */
static const char *
error_for_caller(const TippyViewStatus *status)
{
	return has_privs_of_role(GetUserId(), tippy_view_owner(status->view)) ? status->error : HIDDEN_ERROR;
}

static void
check_can_wait(Oid view)
{
	LOCKTAG tag;

	if (RecoveryInProgress())
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED), errmsg("cannot wait for a view on a standby"),
						errhint("Wait on the primary, which maintains the view.")));

	SET_LOCKTAG_RELATION(tag, MyDatabaseId, view);
	for (LOCKMODE mode = ShareLock; mode <= AccessExclusiveLock; mode++)
		if (tippy_lock_held_by_me(&tag, mode))
			ereport(ERROR,
					(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
					 errmsg("cannot wait for view \"%s\" in a transaction that has created, changed or indexed it",
							get_rel_name(view)),
					 errhint("Commit first.")));
}

static TippyViewSlot *
wake_worker(void)
{
	TippyViewSlot *slot = tippy_views_wake(true) ? tippy_views_slot(MyDatabaseId) : NULL;

	if (slot == NULL)
		ereport(ERROR, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED), errmsg("could not start a worker for views"),
						errhint("Increase max_worker_processes by one for each database that has views.")));
	return slot;
}

static int64
deadline_after(Datum timeout)
{
	float8 seconds = DatumGetFloat8(DirectFunctionCall2(interval_part, CStringGetTextDatum("epoch"), timeout));

	if (seconds < 0)
		ereport(ERROR, (errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("timeout must not be negative")));
	return tippy_now_ms() + (int64) (Min(seconds, INT_MAX) * 1000);
}

static void
give_up(const char *name, const TippyViewStatus *status)
{
	ereport(ERROR,
			(errcode(ERRCODE_QUERY_CANCELED), errmsg("timed out waiting for view \"%s\"", name),
			 !OidIsValid(status->view) ? errdetail("Its worker is busy, or has not started.") :
			 status->unheard		   ? errdetail("The changes of some node are not arriving.") :
			 status->building ? errdetail("It is being built, or waits for writers that began before it was created.") :
								errdetail("It has changes to apply, or waits for a lock on one of its tables.")));
}

Datum
tippy_wait_for_view(PG_FUNCTION_ARGS)
{
	Oid view = find_view(PG_GETARG_TEXT_PP(0));
	const char *name = get_rel_name(view);
	int64 deadline = deadline_after(PG_GETARG_DATUM(1));
	TippyViewSlot *slot;
	uint64 barrier;

	check_can_wait(view);
	slot = tippy_views_slot(MyDatabaseId);
	if (slot == NULL)
		slot = wake_worker();
	barrier = pg_atomic_add_fetch_u64(&slot->barrier, 1);
	(void) wake_worker();

	ConditionVariablePrepareToSleep(&slot->reported);
	for (;;)
	{
		TippyViewStatus status = read_status(view);

		if (status.reached >= barrier)
			break;
		if (status.error_code != 0 && status.failed_after >= barrier)
			ereport(ERROR,
					(errcode(status.error_code), errmsg("view \"%s\" has stopped: %s", name, error_for_caller(&status)),
					 errhint("It is tried again, and goes on once the cause is gone.")));
		if (tippy_now_ms() >= deadline)
			give_up(name, &status);
		if (ConditionVariableTimedSleep(&slot->reported, Min(RECHECK_MS, tippy_ms_until(deadline)),
										tippy_wait_event(TIPPY_WAIT_VIEW)) ||
			!OidIsValid(status.view))
		{
			AcceptInvalidationMessages();
			if (!tippy_is_view_relation(view))
				ereport(ERROR, (errcode(ERRCODE_UNDEFINED_TABLE), errmsg("view \"%s\" was dropped", name)));
		}
	}
	ConditionVariableCancelSleep();
	PG_RETURN_VOID();
}

/* This node's own changes are looked up, so they count also while the worker is held up. */
static Datum
lag_of(TippyBook *state, const TippyViewStatus *status)
{
	TippyNodeId self = tippy_in_cluster() ? tippy_map()->self : 0;
	StringInfo position = tippy_mark_read(state, status->view, TIPPY_PART_CURSOR, self);
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz own = position != NULL ? tippy_feed_oldest_change(status->view, position) : 0;
	TimestampTz since = Min(own != 0 ? own : now, status->behind_since != 0 ? status->behind_since : now);

	return DirectFunctionCall2(timestamp_mi, TimestampTzGetDatum(now), TimestampTzGetDatum(Min(since, now)));
}

Datum
tippy_view_states(PG_FUNCTION_ARGS)
{
	ReturnSetInfo *result = (ReturnSetInfo *) fcinfo->resultinfo;
	TippyBook *state = tippy_state_open(AccessShareLock, GetActiveSnapshot());
	ListCell *cell;

	InitMaterializedSRF(fcinfo, 0);
	foreach (cell, tippy_all_views())
	{
		TippyViewStatus status = read_status(lfirst_oid(cell));
		bool failed = status.error_code != 0;
		bool building = status.building || tippy_mark_read(state, lfirst_oid(cell), TIPPY_PART_BUILT, 0) == NULL;
		bool waiting = !OidIsValid(status.view) || status.unheard;
		Datum values[COLUMNS] = {ObjectIdGetDatum(lfirst_oid(cell))};
		bool isnull[COLUMNS] = {[COLUMN_LAG] = building || waiting, [COLUMN_ERROR] = !failed};

		values[COLUMN_STATE] = CStringGetTextDatum(failed	? "stopped" :
												   building ? "building" :
												   waiting	? "waiting" :
															  "running");
		if (!isnull[COLUMN_LAG])
			values[COLUMN_LAG] = lag_of(state, &status);
		if (failed)
			values[COLUMN_ERROR] = CStringGetTextDatum(error_for_caller(&status));
		tuplestore_putvalues(result->setResult, result->setDesc, values, isnull);
	}
	tippy_book_close(state);
	return (Datum) 0;
}
