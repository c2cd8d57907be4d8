/*
 * execute.c
 *	  The answering end of a remote query; cursor.c describes the messages.
 */
#include "postgres.h"

#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "catalog/pg_class.h"
#include "commands/trigger.h"
#include "executor/executor.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "nodes/nodeFuncs.h"
#include "optimizer/planner.h"
#include "parser/analyze.h"
#include "rewrite/rewriteHandler.h"
#include "tcop/pquery.h"
#include "tcop/tcopprot.h"
#include "utils/acl.h"
#include "utils/builtins.h"
#include "utils/lsyscache.h"
#include "utils/memutils.h"
#include "utils/snapmgr.h"

#include "cluster/spans.h"
#include "common/allocator.h"
#include "common/compat.h"
#include "route/access/claims.h"
#include "route/exec/cursor.h"
#include "route/exec/execute.h"
#include "route/snapshot/snapshot.h"
#include "route/unique/unique.h"
#include "route/xact/call.h"

/* The size of the parts in which an executed statement's rows go back. */
#define PART_SIZE (1024 * 1024)

#define PART_HEADER_SIZE 5

#define MOST_ROWS_A_STEP 256

/*
 * The tables that the caller's text names are marked before rewriting, so that
 * those which a policy brings in are still read whole.  The mark is kept in a
 * field that relations do not use and that survives copying.
 */
#define LOCAL_ROWS_MARK "tippy local rows"

typedef struct Request
{
	const char *sql;
	bool partial;
	Oid check_as;
	int nparams;
	Oid *param_types;
	TippyWireType *params;
	int ncolumns;
	TippyWireType *columns;
} Request;

/* Encodes rows into parts. */
typedef struct RowWriter
{
	DestReceiver receiver;
	TippyWireType *columns; /* as the caller expects them, or NULL if checked before */
	int ncolumns;
	bool ready;
	MemoryContext row_context;
	StringInfoData rows; /* after room for the part's header */
	int count;
	int largest;  /* bytes of the largest row so far */
	bool streams; /* send each part when it is full */
} RowWriter;

/* The id of the latest subtransaction at each level from 2 on. */
static List *savepoints;

bool
tippy_wants_local_rows(const RangeTblEntry *rte)
{
	return rte->enrname != NULL && strcmp(rte->enrname, LOCAL_ROWS_MARK) == 0;
}

static bool
mark_tables(Node *node, Request *request)
{
	ListCell *cell;

	if (node == NULL)
		return false;
	if (!IsA(node, Query))
		return expression_tree_walker(node, mark_tables, request);

	foreach (cell, ((Query *) node)->rtable)
	{
		RangeTblEntry *rte = lfirst(cell);

		if (rte->rtekind != RTE_RELATION || rte->relkind == RELKIND_COMPOSITE_TYPE)
			continue;
		rte->enrname = pstrdup(LOCAL_ROWS_MARK);
		tippy_rte_set_check_as((Query *) node, rte, request->check_as);
	}
	return query_tree_walker((Query *) node, mark_tables, request, 0);
}

static TippyWireType *
get_types(StringInfo in, int *count, Oid **types)
{
	TippyWireType *wires;

	*count = (int) pq_getmsgint(in, 2);
	wires = palloc(*count * sizeof(TippyWireType));
	*types = palloc(*count * sizeof(Oid));
	for (int i = 0; i < *count; i++)
	{
		(*types)[i] = tippy_wire_get_type(in);
		tippy_wire_type(&wires[i], (*types)[i], -1);
	}
	return wires;
}

/* The role whose privileges and policies apply; none apply to a query that is vouched for. */
static Oid
read_authority(StringInfo in)
{
	const char *role;

	if (pq_getmsgbyte(in))
	{
		tippy_claims_check(in);
		return BOOTSTRAP_SUPERUSERID;
	}
	role = tippy_wire_get_string(in);
	return *role ? get_role_oid(role, false) : InvalidOid;
}

static void
read_query(StringInfo in, Request *request)
{
	Oid *column_types;

	tippy_keep_freed_memory();
	tippy_cluster_wait_open();
	request->sql = pstrdup(tippy_wire_get_string(in));
	request->partial = pq_getmsgbyte(in);
	request->check_as = read_authority(in);
	request->params = get_types(in, &request->nparams, &request->param_types);
	request->columns = get_types(in, &request->ncolumns, &column_types);
}

static ParamListInfo
read_params(StringInfo in, Request *request)
{
	ParamListInfo params = makeParamList(request->nparams);

	for (int i = 0; i < request->nparams; i++)
	{
		ParamExternData *param = &params->params[i];

		param->value = tippy_wire_get_value(in, &request->params[i], &param->isnull);
		param->ptype = request->param_types[i];
		param->pflags = PARAM_FLAG_CONST;
	}
	return params;
}

/*
 * Have the plan return its aggregates' states.  If it has no Agg on top, there
 * are only groups, or min() and max() from an index, whose states are their values.
 */
static void
stop_at_states(Plan *plan)
{
	ListCell *cell;

	if (!IsA(plan, Agg))
		return;
	((Agg *) plan)->aggsplit = AGGSPLIT_INITIAL_SERIAL;
	foreach (cell, plan->targetlist)
	{
		Expr *expression = lfirst_node(TargetEntry, cell)->expr;

		if (IsA(expression, Aggref))
			mark_partial_aggref((Aggref *) expression, AGGSPLIT_INITIAL_SERIAL);
	}
}

/* The table behind a view is looked up as the view's owner, who may use its schema. */
static Query *
analyze_request(Request *request)
{
	int level = tippy_wire_begin_text();
	RawStmt *raw = linitial_node(RawStmt, pg_parse_query(request->sql));
	Oid caller;
	int context;
	Query *query;

	GetUserIdAndSecContext(&caller, &context);
	if (OidIsValid(request->check_as))
		SetUserIdAndSecContext(request->check_as, context);
	query = parse_analyze_fixedparams(raw, request->sql, request->param_types, request->nparams, NULL);
	SetUserIdAndSecContext(caller, context);
	tippy_wire_end_text(level);
	return query;
}

static PlannedStmt *
plan_request(Request *request, ParamListInfo params)
{
	Query *query = analyze_request(request);
	List *rewritten;
	PlannedStmt *plan;

	(void) mark_tables((Node *) query, request);
	rewritten = QueryRewrite(query);
	if (list_length(rewritten) != 1 || linitial_node(Query, rewritten)->utilityStmt != NULL)
		elog(ERROR, "another node's statement was not rewritten to one query");

	plan = pg_plan_query(linitial(rewritten), request->sql, 0, params);
	if (request->partial)
		stop_at_states(plan->planTree);
	return plan;
}

static void
send_rows(RowWriter *writer)
{
	uint32 count = pg_hton32(writer->count);

	if (writer->count == 0)
		return;
	writer->rows.data[0] = TIPPY_PART_ROWS;
	memcpy(writer->rows.data + 1, &count, sizeof(count));
	tippy_call_send_part(&writer->rows);
	writer->rows.len = PART_HEADER_SIZE;
	writer->count = 0;
}

/* Values travel as they are stored, so a mismatch must never reach the caller. */
static void
learn_columns(RowWriter *writer, TupleDesc desc)
{
	MemoryContext caller = MemoryContextSwitchTo(MemoryContextGetParent(writer->row_context));
	TippyWireType *expected = writer->columns;
	bool matches = expected == NULL || writer->ncolumns == desc->natts;

	writer->ncolumns = desc->natts;
	writer->columns = palloc(desc->natts * sizeof(TippyWireType));
	for (int i = 0; matches && i < desc->natts; i++)
	{
		tippy_wire_type(&writer->columns[i], TupleDescAttr(desc, i)->atttypid, -1);
		matches = expected == NULL || expected[i].type == writer->columns[i].type;
	}
	if (!matches)
		ereport(ERROR, (errcode(ERRCODE_DATATYPE_MISMATCH), errmsg("the statement has other result types on this node"),
						errhint("Make the types and functions that it uses the same on every node.")));
	writer->ready = true;
	MemoryContextSwitchTo(caller);
}

static bool
write_row(TupleTableSlot *slot, DestReceiver *receiver)
{
	RowWriter *writer = (RowWriter *) receiver;
	int before = writer->rows.len;
	MemoryContext caller;

	if (!writer->ready)
		learn_columns(writer, slot->tts_tupleDescriptor);
	slot_getallattrs(slot);

	caller = MemoryContextSwitchTo(writer->row_context);
	for (int i = 0; i < writer->ncolumns; i++)
		tippy_wire_put_value(&writer->rows, &writer->columns[i], slot->tts_values[i], slot->tts_isnull[i]);
	writer->count++;
	writer->largest = Max(writer->largest, writer->rows.len - before);
	if (writer->streams && writer->rows.len >= PART_SIZE)
		send_rows(writer);
	MemoryContextSwitchTo(caller);
	MemoryContextReset(writer->row_context);
	return true;
}

static void
begin_rows(RowWriter *writer, Request *request)
{
	*writer = (RowWriter){.receiver = *None_Receiver};
	writer->receiver.receiveSlot = write_row;
	writer->row_context = AllocSetContextCreate(CurrentMemoryContext, "tippy row", ALLOCSET_DEFAULT_SIZES);
	initStringInfo(&writer->rows);
	appendStringInfoSpaces(&writer->rows, PART_HEADER_SIZE);
	if (request)
	{
		writer->columns = request->columns;
		writer->ncolumns = request->ncolumns;
	}
}

static char *
portal_name(StringInfo request)
{
	return psprintf("tippy %u", pq_getmsgint(request, 4));
}

/* Steps grow only while the rows are small, so a batch never overshoots by much. */
static void
send_batch(Portal portal, RowWriter *writer, int size, StringInfo reply)
{
	long step = 1;
	bool more;

	do
	{
		more = PortalRunFetch(portal, FETCH_FORWARD, step, &writer->receiver) == step;
		step = Max(Min(Min(step * 4, MOST_ROWS_A_STEP), size / Max(writer->largest, 1)), 1);
	} while (more && writer->rows.len + writer->count < size);

	/* The reader of one large row is spared a round trip to learn that there is no other. */
	if (more && portal->portalPos == 1)
	{
		send_rows(writer);
		more = PortalRunFetch(portal, FETCH_FORWARD, 1, &writer->receiver) == 1;
	}

	send_rows(writer);
	pq_sendint8(reply, more);
	if (!more)
		PortalDrop(portal, false);
}

/* Savepoints are the caller's, level for level. */
static void
hand_to_level(Portal portal, int level)
{
	ResourceOwner owner = CurTransactionResourceOwner;

	for (int i = GetCurrentTransactionNestLevel(); i > level; i--)
		owner = ResourceOwnerGetParent(owner);
	ResourceOwnerNewParent(portal->resowner, owner);
	portal->createSubid = level > 1 ? (SubTransactionId) list_nth_int(savepoints, level - 2) : TopSubTransactionId;
	portal->createLevel = level;
}

static void
on_savepoint_event(SubXactEvent event, SubTransactionId id, SubTransactionId parent, void *arg)
{
	if (event == SUBXACT_EVENT_START_SUB)
	{
		MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);

		while (list_length(savepoints) > GetCurrentTransactionNestLevel() - 2)
			savepoints = list_delete_last(savepoints);
		savepoints = lappend_int(savepoints, (int) id);
		MemoryContextSwitchTo(caller);
	}
}

static void
serve_open(StringInfo in, StringInfo reply)
{
	Portal portal = CreatePortal(portal_name(in), false, false);
	int level = (int) pq_getmsgint(in, 4);
	StringInfoData viewpoint = tippy_viewpoint_get(in);
	MemoryContext caller = MemoryContextSwitchTo(portal->portalContext);
	ResourceOwner owner = CurrentResourceOwner;
	ParamListInfo params;
	Request request;
	RowWriter writer;

	/* So that the tables' locks last as long as the portal. */
	CurrentResourceOwner = portal->resowner;
	read_query(in, &request);
	params = read_params(in, &request);
	portal->cursorOptions = CURSOR_OPT_NO_SCROLL;
	portal->visible = false;
	PortalDefineQuery(portal, NULL, request.sql, CMDTAG_SELECT, list_make1(plan_request(&request, params)), NULL);
	CurrentResourceOwner = owner;
	MemoryContextSwitchTo(caller);

	tippy_viewpoint_push(&viewpoint, false);
	PortalStart(portal, params, 0, GetActiveSnapshot());
	PopActiveSnapshot();
	if (level < GetCurrentTransactionNestLevel())
		hand_to_level(portal, level);

	begin_rows(&writer, &request);
	send_batch(portal, &writer, TIPPY_FIRST_BATCH, reply);
}

static void
serve_fetch(StringInfo in, StringInfo reply)
{
	Portal portal = GetPortalByName(portal_name(in));
	RowWriter writer;

	if (!PortalIsValid(portal))
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_CURSOR_STATE), errmsg("the far part of this statement was rolled back")));
	begin_rows(&writer, NULL);
	send_batch(portal, &writer, (int) pq_getmsgint(in, 4), reply);
}

static void
serve_close(StringInfo in, StringInfo reply)
{
	Portal portal = GetPortalByName(portal_name(in));

	if (PortalIsValid(portal))
		PortalDrop(portal, false);
}

static uint64
run_plan(PlannedStmt *plan, const char *sql, ParamListInfo params, DestReceiver *receiver)
{
	QueryDesc *query = CreateQueryDesc(plan, sql, GetActiveSnapshot(), InvalidSnapshot, receiver, params, NULL, 0);
	uint64 processed;

	ExecutorStart(query, EXEC_FLAG_SKIP_TRIGGERS);
	tippy_executor_run(query);
	processed = query->estate->es_processed;
	ExecutorFinish(query);
	ExecutorEnd(query);
	FreeQueryDesc(query);
	return processed;
}

static void
fire_after_triggers(void)
{
	EState *estate = CreateExecutorState();

	AfterTriggerEndQuery(estate);
	ExecResetTupleTable(estate->es_tupleTable, false);
	ExecCloseResultRelations(estate);
	FreeExecutorState(estate);
}

/* The caller checks new unique keys, as only it can reach the other nodes. */
static void
return_keys(TippyUniqueScope *scope, bool commits)
{
	StringInfoData keys;
	StringInfoData part;

	initStringInfo(&keys);
	initStringInfo(&part);
	while (tippy_unique_take_keys(scope, &keys))
	{
		if (commits)
			ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
							errmsg("cannot check a unique key that a function wrote at a far row"),
							errhint("Run the statement between BEGIN and COMMIT.")));
		resetStringInfo(&part);
		pq_sendint8(&part, TIPPY_PART_KEYS);
		pq_sendbytes(&part, keys.data, keys.len);
		tippy_call_send_part(&part);
	}
}

/*
 * All sets run as one command, so that ON CONFLICT cannot affect a row twice,
 * and AFTER triggers see all the rows.
 */
static void
serve_execute(StringInfo in, StringInfo reply)
{
	StringInfoData viewpoint = tippy_viewpoint_get(in);
	bool commits = pq_getmsgbyte(in);
	int sets = (int) pq_getmsgint(in, 4);
	MemoryContext set_context = AllocSetContextCreate(CurrentMemoryContext, "tippy set", ALLOCSET_DEFAULT_SIZES);
	ParamListInfo params;
	PlannedStmt *plan;
	Request request;
	RowWriter writer;
	TippyUniqueScope scope;
	uint64 processed = 0;

	read_query(in, &request);
	params = read_params(in, &request);
	plan = plan_request(&request, sets == 1 ? params : NULL);
	begin_rows(&writer, &request);
	writer.streams = true;

	tippy_viewpoint_push(&viewpoint, true);
	if (commits)
		tippy_spans_trust_caller();
	tippy_unique_enter(&scope, TIPPY_UNIQUE_COLLECT);
	PG_TRY();
	{
		MemoryContext caller = MemoryContextSwitchTo(set_context);

		AfterTriggerBeginQuery();
		for (int i = 0; i < sets; i++)
		{
			processed += run_plan(plan, request.sql, i == 0 ? params : read_params(in, &request), &writer.receiver);
			MemoryContextReset(set_context);
		}
		MemoryContextSwitchTo(caller);
		fire_after_triggers();
	}
	PG_FINALLY();
	{
		tippy_unique_leave(&scope);
	}
	PG_END_TRY();
	PopActiveSnapshot();

	send_rows(&writer);
	return_keys(&scope, commits);
	pq_sendint64(reply, processed);
}

void
tippy_execute_init(void)
{
	RegisterSubXactCallback(on_savepoint_event, NULL);
	tippy_call_register("open", serve_open);
	tippy_call_register("fetch", serve_fetch);
	tippy_call_register_internal("close", serve_close);
	tippy_call_register("execute", serve_execute);
}
