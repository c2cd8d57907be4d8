/*
 * status.c
 *	  How the views are doing on this node.
 */
#include "postgres.h"

#include "funcapi.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/snapmgr.h"
#include "utils/timestamp.h"

#include "cluster/cluster.h"
#include "common/compat.h"
#include "view/position.h"
#include "view/state.h"
#include "view/status.h"

enum
{
	COLUMN_VIEW,
	COLUMN_STATE,
	COLUMN_LAG,
	COLUMN_ERROR,
	COLUMNS
};

PG_FUNCTION_INFO_V1(tippy_view_states);
PG_FUNCTION_INFO_V1(tippy_view_query_text);

TippyViewStatus
tippy_view_status(Oid view)
{
	TippyViewStatus status = {InvalidOid};
	TippyViewSlot *slot;

	LWLockAcquire(tippy_views_lock, LW_SHARED);
	slot = tippy_views_slot(MyDatabaseId);
	for (int i = 0; slot != NULL && i < TIPPY_MAX_VIEWS; i++)
		if (slot->statuses[i].view == view)
			status = slot->statuses[i];
	LWLockRelease(tippy_views_lock);

	if (status.error_code != 0 && !has_privs_of_role(GetUserId(), tippy_view_owner(view)))
		strlcpy(status.error, "only the view's owner may see why", sizeof(status.error));
	return status;
}

bool
tippy_view_was_built(Oid view)
{
	TippyBook *state = tippy_state_open(AccessShareLock, GetActiveSnapshot());
	bool built = tippy_mark_read(state, view, TIPPY_PART_BUILT, 0) != NULL;

	tippy_book_close(state);
	return built;
}

/* This node's own changes are looked up, so they count also while the worker is held up. */
static Datum
lag_of(TippyBook *state, const TippyViewStatus *status)
{
	TippyNodeId self = tippy_in_cluster() ? tippy_map()->self : 0;
	StringInfo position = tippy_mark_read(state, status->view, TIPPY_PART_CURSOR, self);
	TimestampTz now = GetCurrentTimestamp();
	TimestampTz own = position != NULL ? tippy_position_oldest_change(status->view, position) : 0;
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
		TippyViewStatus status = tippy_view_status(lfirst_oid(cell));
		bool failed = status.error_code != 0;
		bool building = status.building || !tippy_view_was_built(lfirst_oid(cell));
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
			values[COLUMN_ERROR] = CStringGetTextDatum(status.error);
		tuplestore_putvalues(result->setResult, result->setDesc, values, isnull);
	}
	tippy_book_close(state);
	return (Datum) 0;
}

/*
 * pg_get_viewdef() waits for the locks of a view's tables, just when one asks why
 * the view lags.  This gives null instead.
 */
Datum
tippy_view_query_text(PG_FUNCTION_ARGS)
{
	Oid view = PG_GETARG_OID(0);
	ListCell *cell;

	foreach (cell, tippy_is_view_relation(view) ? lcons_oid(view, tippy_relations_read_by(view)) : NIL)
		if (!ConditionalLockRelationOid(lfirst_oid(cell), AccessShareLock))
			PG_RETURN_NULL();

	/* It may have been dropped before it was locked. */
	if (!tippy_is_view_relation(view))
		PG_RETURN_NULL();
	return DirectFunctionCall2(pg_get_viewdef_ext, ObjectIdGetDatum(view), BoolGetDatum(true));
}
