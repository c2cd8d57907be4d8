/*
 * values.c
 *	  nextval() and its kin, for shared sequences.
 *
 * Each function here has a namesake in pg_catalog.  It passes the call on to
 * that for a sequence that is not shared, and also for a call that must be
 * refused, so that the errors are PostgreSQL's own.
 */
#include "postgres.h"

#include "access/htup_details.h"
#include "access/xact.h"
#include "commands/sequence.h"
#include "funcapi.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/lmgr.h"
#include "utils/acl.h"
#include "utils/fmgroids.h"
#include "utils/fmgrprotos.h"
#include "utils/lsyscache.h"

#include "keys/home.h"
#include "keys/lane.h"
#include "keys/shelf.h"
#include "repl/repl.h"
#include "route/xact/call.h"
#include "sequence/internal.h"

/* What currval() returns. */
typedef struct Current
{
	Oid sequence;
	int64 value;
} Current;

static HTAB *currents;

/* InvalidOid if nextval() was last called for a sequence that is not shared. */
static Oid last_drawn;

PG_FUNCTION_INFO_V1(tippy_nextval);
PG_FUNCTION_INFO_V1(tippy_currval);
PG_FUNCTION_INFO_V1(tippy_lastval);
PG_FUNCTION_INFO_V1(tippy_setval);
PG_FUNCTION_INFO_V1(tippy_sequence_last_value);
PG_FUNCTION_INFO_V1(tippy_sequence_data);
PG_FUNCTION_INFO_V1(tippy_sequence_row);

static const TippyKeySource *
lock_shared(Oid sequence)
{
	LockRelationOid(sequence, RowExclusiveLock);
	return tippy_shared_sequence(sequence);
}

static bool
permits(Oid sequence, AclMode any)
{
	return pg_class_aclcheck(sequence, GetUserId(), any) == ACLCHECK_OK;
}

static bool
may_write(void)
{
	return !XactReadOnly && !IsInParallelMode();
}

static void
set_current(Oid sequence, int64 value)
{
	if (currents == NULL)
		currents = hash_create("tippy currval", 16, &(HASHCTL){.keysize = sizeof(Oid), .entrysize = sizeof(Current)},
							   HASH_ELEM | HASH_BLOBS);
	((Current *) hash_search(currents, &sequence, HASH_ENTER, NULL))->value = value;
}

static const Current *
current_of(Oid sequence)
{
	if (currents == NULL || !OidIsValid(sequence) || lock_shared(sequence) == NULL)
		return NULL;
	return hash_search(currents, &sequence, HASH_FIND, NULL);
}

void
tippy_values_discard(void)
{
	if (currents != NULL)
		hash_destroy(currents);
	currents = NULL;
	last_drawn = InvalidOid;
}

/* An identity column needs no privilege on its sequence.  No SQL makes a call of this form; see redirect.c. */
static bool
is_for_identity(FunctionCallInfo fcinfo)
{
	const Node *call = fcinfo->flinfo != NULL ? fcinfo->flinfo->fn_expr : NULL;

	return call != NULL && IsA(call, FuncExpr) && ((const FuncExpr *) call)->funcformat == COERCE_SQL_SYNTAX;
}

Datum
tippy_nextval(PG_FUNCTION_ARGS)
{
	Oid sequence = PG_GETARG_OID(0);
	const TippyKeySource *source = lock_shared(sequence);
	bool checked = !is_for_identity(fcinfo);
	FormData_pg_sequence form;
	int64 value;

	if (source == NULL || !may_write() || (checked && !permits(sequence, ACL_USAGE | ACL_UPDATE)))
	{
		value = nextval_internal(sequence, checked);
		last_drawn = InvalidOid;
		PG_RETURN_INT64(value);
	}

	/* An old copy of this node would issue its values again. */
	tippy_repl_wait_vouched();
	form = tippy_sequence_form(sequence);
	if (!tippy_lane_draw(source->token, tippy_serving_peer() ? tippy_map()->self : tippy_write_node(),
						 tippy_sequence_limit(&form), &value))
		ereport(ERROR, (errcode(ERRCODE_SEQUENCE_GENERATOR_LIMIT_EXCEEDED),
						errmsg("nextval: reached %s value of sequence \"%s\" (%lld)",
							   form.seqincrement > 0 ? "maximum" : "minimum", get_rel_name(sequence),
							   (long long) (form.seqincrement > 0 ? form.seqmax : form.seqmin)),
						errdetail("Any values that remain are leased to other nodes.")));

	value = tippy_ordinal(form.seqincrement, value);
	set_current(sequence, value);
	last_drawn = sequence;
	PG_RETURN_INT64(value);
}

Datum
tippy_currval(PG_FUNCTION_ARGS)
{
	const Current *current = current_of(PG_GETARG_OID(0));

	if (current == NULL || !permits(current->sequence, ACL_SELECT | ACL_USAGE))
		return currval_oid(fcinfo);
	PG_RETURN_INT64(current->value);
}

Datum
tippy_lastval(PG_FUNCTION_ARGS)
{
	if (!OidIsValid(last_drawn))
		return lastval(fcinfo);
	if (current_of(last_drawn) == NULL)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("lastval is not yet defined in this session")));
	return DirectFunctionCall1(tippy_currval, ObjectIdGetDatum(last_drawn));
}

/* request := token:int64 version:int64 */
static void
serve_await(StringInfo request, StringInfo reply)
{
	TippyToken token = pq_getmsgint64(request);

	tippy_shelf_await(token, pq_getmsgint64(request));
}

typedef struct Setting
{
	TippyPosition position;
	int64 limit;
	int64 epoch; /* that it began */
} Setting;

static bool
begin_epoch(TippyBlocks *blocks, void *arg)
{
	Setting *setting = arg;

	blocks->limit = setting->limit;
	tippy_blocks_set(blocks, tippy_ordinal(blocks->increment, setting->position.value), setting->position.called);
	setting->epoch = blocks->epoch;
	return true;
}

/* Blocks keep their holders, so no two nodes issue one value even while some have yet to hear of the epoch. */
Datum
tippy_setval(PG_FUNCTION_ARGS)
{
	Oid sequence = PG_GETARG_OID(0);
	Setting setting = {{PG_GETARG_INT64(1), PG_NARGS() < 3 || PG_GETARG_BOOL(2)}};
	const TippyKeySource *source = lock_shared(sequence);
	FormData_pg_sequence form = {0};
	StringInfoData request;

	if (source != NULL)
		form = tippy_sequence_form(sequence);
	if (source == NULL || !may_write() || !permits(sequence, ACL_UPDATE) || setting.position.value < form.seqmin ||
		setting.position.value > form.seqmax)
		return PG_NARGS() < 3 ? setval_oid(fcinfo) : setval3_oid(fcinfo);

	/* A first call, which asks for nothing, finds a node that is down before anything has changed. */
	tippy_cluster_wait_open();
	initStringInfo(&request);
	pq_sendint64(&request, source->token);
	pq_sendint64(&request, 0);
	tippy_call(tippy_map()->primaries, "sequence.await", &request, NULL);

	setting.limit = tippy_sequence_limit(&form);
	request.len -= sizeof(int64);
	pq_sendint64(&request, tippy_shelf_change(source->token, begin_epoch, &setting)->version);
	tippy_call(tippy_map()->primaries, "sequence.await", &request, NULL);
	tippy_lane_give_start(source->token, setting.epoch);

	if (setting.position.called)
		set_current(sequence, setting.position.value);
	PG_RETURN_INT64(setting.position.value);
}

/*
 * request := token:int64
 * reply   := holder:int64 ordinal:int64
 */
static void
serve_highest(StringInfo request, StringInfo reply)
{
	TippyToken token = pq_getmsgint64(request);
	int64 issued = tippy_lane_highest(token);
	const TippyBlocks *blocks = tippy_shelf_get(token);

	pq_sendint64(reply, tippy_holder(tippy_map()->self));
	pq_sendint64(reply, blocks != NULL ? Max(issued, blocks->lent) : issued);
}

static bool
is_among(TippyHolder holder, const TippyHolder *holders, int count)
{
	while (count > 0)
		if (holders[--count] == holder)
			return true;
	return false;
}

TippyPosition
tippy_sequence_position(const TippyKeySource *source)
{
	FormData_pg_sequence form = tippy_sequence_form(source->relid);
	StringInfoData replies[TIPPY_MAX_NODES];
	TippyHolder heard[TIPPY_MAX_NODES + 1] = {TIPPY_NO_HOLDER};
	int count = 1;
	int64 highest = PG_INT64_MIN;
	const TippyBlocks *blocks;
	TippyNodeSet nodes;
	StringInfoData request;

	tippy_cluster_wait_open();
	nodes = tippy_map()->primaries & ~tippy_silent_nodes();
	initStringInfo(&request);
	pq_sendint64(&request, source->token);
	tippy_call(nodes, "sequence.highest", &request, replies);
	foreach_node_id (node, nodes)
	{
		int64 ordinal;

		heard[count++] = pq_getmsgint64(&replies[node]);
		ordinal = pq_getmsgint64(&replies[node]);
		highest = Max(highest, ordinal);
	}

	/* A holder that is down or gone may have issued all that it had. */
	if ((blocks = tippy_shelf_get(source->token)) == NULL)
		blocks = tippy_shelf_await(source->token, 0);
	for (int i = 0; i < blocks->count; i++)
		if (!is_among(blocks->blocks[i].holder, heard, count))
			highest = Max(highest, blocks->blocks[i].last);

	if (highest >= blocks->start)
		return (TippyPosition){tippy_ordinal(source->increment, Min(highest, tippy_sequence_limit(&form))), true};
	return (TippyPosition){tippy_ordinal(source->increment, blocks->set), blocks->start != blocks->set};
}

Datum
tippy_sequence_last_value(PG_FUNCTION_ARGS)
{
	const TippyKeySource *source = lock_shared(PG_GETARG_OID(0));
	TippyPosition position;

	if (source == NULL || !permits(source->relid, ACL_SELECT | ACL_USAGE))
		return pg_sequence_last_value(fcinfo);
	position = tippy_sequence_position(source);
	if (!position.called)
		PG_RETURN_NULL();
	PG_RETURN_INT64(position.value);
}

/* Both kinds of row begin with last_value and end with is_called; between them may be log_cnt. */
static Datum
position_row(FunctionCallInfo fcinfo, bool known)
{
	TippyPosition position = {0};
	Datum values[3] = {0};
	bool nulls[] = {!known, !known, !known};
	TupleDesc desc;

	if (get_call_result_type(fcinfo, NULL, &desc) != TYPEFUNC_COMPOSITE || desc->natts > lengthof(values))
		elog(ERROR, "return type must be a row type");
	if (known)
		position = tippy_sequence_position(tippy_shared_sequence(PG_GETARG_OID(0)));
	values[0] = Int64GetDatum(position.value);
	values[desc->natts - 1] = BoolGetDatum(position.called);
	return HeapTupleGetDatum(heap_form_tuple(BlessTupleDesc(desc), values, nulls));
}

/* This is how pg_dump reads sequences from version 18 on. */
Datum
tippy_sequence_data(PG_FUNCTION_ARGS)
{
	Oid sequence = PG_GETARG_OID(0);

	LockRelationOid(sequence, AccessShareLock);
#ifdef F_PG_GET_SEQUENCE_DATA
	if (tippy_shared_sequence(sequence) == NULL)
		return pg_get_sequence_data(fcinfo);
#endif
	return position_row(fcinfo, tippy_shared_sequence(sequence) != NULL && permits(sequence, ACL_SELECT));
}

/* Stands in for a shared sequence in FROM. */
Datum
tippy_sequence_row(PG_FUNCTION_ARGS)
{
	Oid sequence = PG_GETARG_OID(0);

	LockRelationOid(sequence, AccessShareLock);
	if (tippy_shared_sequence(sequence) == NULL)
		ereport(ERROR, (errcode(ERRCODE_WRONG_OBJECT_TYPE), errmsg("relation %u is not a shared sequence", sequence)));
	if (!permits(sequence, ACL_SELECT))
		aclcheck_error(ACLCHECK_NO_PRIV, OBJECT_SEQUENCE, get_rel_name(sequence));
	return position_row(fcinfo, true);
}

void
tippy_values_init(void)
{
	tippy_call_register_internal("sequence.await", serve_await);
	tippy_call_register_internal("sequence.highest", serve_highest);
}
