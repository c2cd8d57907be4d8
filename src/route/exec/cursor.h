/*
 * cursor.h
 *	  Run an access's query on another node and read its rows.
 */
#ifndef TIPPY_CURSOR_H
#define TIPPY_CURSOR_H

#include "nodes/plannodes.h"

#include "cluster/cluster.h"
#include "common/wire.h"
#include "route/access/access.h"
#include "route/snapshot/snapshot.h"

/* A query made ready to send. */
typedef struct TippyRemoteQuery
{
	StringInfoData header;
	int nparams;
	int ncolumns;
	TippyWireType *params;
	TippyWireType *columns;
} TippyRemoteQuery;

/* Belongs to the memory context in which it was opened. */
typedef struct TippyCursor TippyCursor;

extern TippyRemoteQuery *tippy_remote_query(const TippyAccess *access, const PlannedStmt *plan);

/*
 * Neither waits.  "open" streams a query's rows.  "execute" runs a statement to
 * its end, once for each set of parameters, and may commit along with it.  An open
 * cursor lasts until the given level of savepoints is rolled back; but if
 * "alone", the query has one row at most, and the far node may end it at once.
 */
extern TippyCursor *tippy_cursor_open(TippyNodeId node, TippyRemoteQuery *query, const TippyViewpoint *viewpoint,
									  const StringInfoData *params, int level, bool alone);
extern TippyCursor *tippy_cursor_execute(TippyNodeId node, TippyRemoteQuery *query, const TippyViewpoint *viewpoint,
										 const StringInfoData *params, int sets, bool commit);

/* Wait for an executed statement, keeping its rows; returns how many it changed. */
extern uint64 tippy_cursor_finish(TippyCursor *cursor);

/* The values are allocated in the current context. */
extern bool tippy_cursor_next(TippyCursor *cursor, Datum *values, bool *nulls);

extern TippyNodeId tippy_cursor_node(const TippyCursor *cursor);
extern void tippy_cursor_close(TippyCursor *cursor);

/* The first byte of the parts that the far node sends. */
#define TIPPY_PART_ROWS 'r'
#define TIPPY_PART_KEYS 'k'

#endif /* TIPPY_CURSOR_H */
