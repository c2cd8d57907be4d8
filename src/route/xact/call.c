/*
 * call.c
 *	  Both ends of a call to another node.
 *
 * A call is SELECT tippy.serve(request).  The request, in wire.h's terms:
 *
 *		int16	protocol version
 *		string	procedure
 *		int64	the calling session (see deadlock.h)
 *		int64	the callee's tenure, as the caller's map has it
 *		string	role; internal procedures have neither this nor the next three
 *		int8	whether this is the check of a foreign key
 *		string, string ...	settings and their values, up to an empty name
 *		string	session user
 *		...		the procedure's own request
 *
 * Each row of the result is a message: a TIPPY_MESSAGE byte and a payload.  The last
 * one ends with the trailer that ledger.c describes.
 */
#include "postgres.h"

#include "access/parallel.h"
#include "access/xact.h"
#include "catalog/pg_authid.h"
#include "funcapi.h"
#include "libpq/pqformat.h"
#include "miscadmin.h"
#include "storage/lock.h"
#include "utils/acl.h"
#include "utils/guc.h"
#include "utils/guc_tables.h"
#include "utils/memutils.h"

#include "cluster/protocol.h"
#include "common/compat.h"
#include "common/watch.h"
#include "common/wire.h"
#include "repl/repl.h"
#include "route/history/ledger.h"
#include "route/xact/call.h"
#include "route/xact/deadlock.h"
#include "route/xact/serial.h"

typedef struct Procedure
{
	const char *name;
	TippyProcedure run;
	bool internal;
} Procedure;

/* The server's own settings that change what a statement does. */
static const char *const forwarded_settings[] = {
	"search_path",
	"DateStyle",
	"IntervalStyle",
	"TimeZone",
	"timezone_abbreviations",
	"extra_float_digits",
	"bytea_output",
	"standard_conforming_strings",
	"backslash_quote",
	"array_nulls",
	"transform_null_equals",
	"quote_all_identifiers",
	"xmloption",
	"xmlbinary",
	"lc_monetary",
	"lc_numeric",
	"lc_time",
	"default_text_search_config",
	"default_table_access_method",
	"default_tablespace",
	"default_toast_compression",
	"check_function_bodies",
	"row_security",
	"session_replication_role",
	"lock_timeout",
	"tippy.commit_timeout",
	"client_min_messages",
};

void (*tippy_before_call_hook)(void);

static List *procedures;
static bool serving;

TippyWatch tippy_serving_watch;
static ReturnSetInfo *current_result;

PG_FUNCTION_INFO_V1(tippy_serve);

static void
add_procedure(const char *name, TippyProcedure run, bool internal)
{
	MemoryContext caller = MemoryContextSwitchTo(TopMemoryContext);
	Procedure *procedure = palloc(sizeof(Procedure));

	*procedure = (Procedure){name, run, internal};
	procedures = lappend(procedures, procedure);
	MemoryContextSwitchTo(caller);
}

void
tippy_call_register(const char *name, TippyProcedure procedure)
{
	add_procedure(name, procedure, false);
}

void
tippy_call_register_internal(const char *name, TippyProcedure procedure)
{
	add_procedure(name, procedure, true);
}

static const Procedure *
find_procedure(const char *name)
{
	ListCell *cell;

	foreach (cell, procedures)
		if (strcmp(((Procedure *) lfirst(cell))->name, name) == 0)
			return lfirst(cell);

	ereport(ERROR,
			(errcode(ERRCODE_PROTOCOL_VIOLATION), errmsg("another node asked for unknown procedure \"%s\"", name),
			 errhint("Run the same version of tippy on every node.")));
}

static void
put_setting(StringInfo out, const char *name)
{
	const char *value = GetConfigOption(name, true, false);

	if (value == NULL)
		return;
	tippy_wire_put_string(out, name);
	tippy_wire_put_string(out, value);
}

/* Add those that applications and other extensions define; policies read them. */
static void
put_settings(StringInfo out)
{
	int count;
	struct config_generic **settings = tippy_all_settings(&count);

	for (int i = 0; i < lengthof(forwarded_settings); i++)
		put_setting(out, forwarded_settings[i]);

	for (int i = 0; i < count; i++)
		if (settings[i]->group == CUSTOM_OPTIONS && settings[i]->context == PGC_USERSET &&
			settings[i]->source != PGC_S_DEFAULT && strncmp(settings[i]->name, "tippy.", strlen("tippy.")) != 0)
			put_setting(out, settings[i]->name);

	tippy_wire_put_string(out, "");
}

static void
check_may_call(TippyNodeId node)
{
	const char *name = NameStr(tippy_map()->nodes[node].name);

	if (serving)
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot reach node \"%s\" while working for another node", name),
						errdetail("A function in a constraint or an index reads a table that spans nodes."),
						errhint("Make that check in a trigger.")));
	if (IsParallelWorker())
		ereport(ERROR, (errcode(ERRCODE_FEATURE_NOT_SUPPORTED),
						errmsg("cannot reach node \"%s\" from a parallel worker", name),
						errhint("Mark functions that read tippy tables PARALLEL RESTRICTED.")));
}

TippyExchange *
tippy_call_start(TippyNodeId node, const char *name, const StringInfoData *request, const char *then, int flags)
{
	StringInfoData message;
	TippyExchange *exchange;

	check_may_call(node);
	tippy_before_call_hook();

	initStringInfo(&message);
	pq_sendint16(&message, TIPPY_PROTOCOL_VERSION);
	tippy_wire_put_string(&message, name);
	pq_sendint64(&message, tippy_session_id());
	pq_sendint64(&message, tippy_map()->nodes[node].tenure);
	if (!find_procedure(name)->internal)
	{
		tippy_wire_put_string(&message, GetUserNameFromId(GetUserId(), false));
		pq_sendint8(&message, InNoForceRLSOperation());
		put_settings(&message);
		tippy_wire_put_string(&message, GetUserNameFromId(GetSessionUserId(), false));
	}
	if (request)
		pq_sendbytes(&message, request->data, request->len);

	exchange = tippy_exchange_send(node, &message, then, flags);
	pfree(message.data);
	return exchange;
}

void
tippy_call_finish(TippyExchange *exchange, StringInfo reply)
{
	StringInfoData message;

	if (reply)
		initStringInfo(reply);
	while (tippy_exchange_next(exchange, &message))
		if (reply)
			appendBinaryStringInfo(reply, message.data + message.cursor, message.len - message.cursor);
	tippy_exchange_free(exchange);
}

void
tippy_call(TippyNodeSet nodes, const char *name, const StringInfoData *request, StringInfoData *replies)
{
	TippyNodeId self = tippy_map()->self;
	TippyNodeSet others = nodes & ~TIPPY_NODE_BIT(self);
	TippyExchange *exchanges[TIPPY_MAX_NODES];

	foreach_node_id (node, others)
		exchanges[node] = tippy_call_start(node, name, request, NULL, 0);

	if (others != nodes)
	{
		StringInfoData own_request = request ? *request : (StringInfoData){.data = ""};
		StringInfoData reply;

		own_request.cursor = 0;
		initStringInfo(&reply);
		find_procedure(name)->run(&own_request, &reply);
		if (replies)
			replies[self] = reply;
	}

	foreach_node_id (node, others)
		tippy_call_finish(exchanges[node], replies ? &replies[node] : NULL);
}

static void
send_message(char kind, const StringInfoData *payload)
{
	bytea *message = palloc(VARHDRSZ + 1 + (Size) payload->len);
	Datum value = PointerGetDatum(message);
	bool isnull = false;

	SET_VARSIZE(message, VARHDRSZ + 1 + payload->len);
	VARDATA(message)[0] = kind;
	memcpy(VARDATA(message) + 1, payload->data, payload->len);
	tuplestore_putvalues(current_result->setResult, current_result->setDesc, &value, &isnull);
	pfree(message);
}

void
tippy_call_send_part(const StringInfoData *part)
{
	send_message(TIPPY_MESSAGE_PART, part);
}

static void
run_as(Oid role, int context, const Procedure *procedure, StringInfo request, StringInfo reply)
{
	Oid own_role;
	int own_context;

	GetUserIdAndSecContext(&own_role, &own_context);
	SetUserIdAndSecContext(role, own_context | context | SECURITY_LOCAL_USERID_CHANGE);
	procedure->run(request, reply);
	SetUserIdAndSecContext(own_role, own_context);
}

static Oid
find_role(const char *name)
{
	Oid role = get_role_oid(name, true);

	if (!OidIsValid(role))
		ereport(ERROR, (errcode(ERRCODE_UNDEFINED_OBJECT), errmsg("role \"%s\" does not exist", name),
						errhint("Create the role on every node.")));
	return role;
}

/*
 * Only a superuser may set this, and the peers' role need not be one.  So do as
 * a parallel worker does: install the user, and have the setting agree.
 */
static void
take_session_user(const char *name)
{
	Oid user = find_role(name);

	if (user == GetSessionUserId())
		return;
	SetSessionAuthorization(user, superuser_arg(user));
	InitializingParallelWorker = true;
	PG_TRY();
	{
		tippy_wire_apply_setting("session_authorization", name);
	}
	PG_FINALLY();
	{
		InitializingParallelWorker = false;
	}
	PG_END_TRY();
}

/* Anyone can give a value to a module's setting while the module is not loaded.  Here it may be, or come to be. */
static void
apply_setting(const char *name, const char *value, Oid role)
{
	if (strchr(name, '.') == NULL || strncmp(name, "tippy.", strlen("tippy.")) == 0)
		tippy_wire_apply_setting(name, value);
	else
		(void) set_config_option_ext(name, value, PGC_USERSET, PGC_S_SESSION, role, GUC_ACTION_SAVE, true, WARNING,
									 false);
}

/*
 * Run a procedure as its caller.  The security context keeps users' code from
 * changing role, and from leaving anything in a session that others will use:
 * temporary tables, held cursors, or deferred triggers, which would fire at
 * commit with the rights of the peers' role.
 */
static void
run_as_caller(const Procedure *procedure, StringInfo request, StringInfo reply)
{
	Oid role = find_role(tippy_wire_get_string(request));
	int context = pq_getmsgbyte(request) ? SECURITY_NOFORCE_RLS : 0;
	int level = NewGUCNestLevel();
	const char *name;

	while (*(name = tippy_wire_get_string(request)) != '\0')
		apply_setting(name, tippy_wire_get_string(request), role);
	take_session_user(tippy_wire_get_string(request));

	run_as(role, context | SECURITY_RESTRICTED_OPERATION, procedure, request, reply);
	AtEOXact_GUC(false, level);
}

/* Only primaries are sure to know where shards have moved.  One that has just come back may know that first. */
static void
check_caller(void)
{
	TippyNodeSet caller = TIPPY_NODE_BIT(tippy_session_node());

	if (likely(tippy_map()->primaries & caller))
		return;
	tippy_map_sync();
	if (!(tippy_map()->primaries & caller))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("the calling node was failed over, or is being removed"),
						errhint("Try the transaction again on another node.")));
}

Datum
tippy_serve(PG_FUNCTION_ARGS)
{
	bytea *argument = PG_GETARG_BYTEA_PP(0);
	StringInfoData request = {.data = VARDATA_ANY(argument), .len = (int) VARSIZE_ANY_EXHDR(argument)};
	const Procedure *procedure;
	uint64 tenure;
	StringInfoData reply;

	tippy_protocol_check((int) pq_getmsgint(&request, 2));
	procedure = find_procedure(tippy_wire_get_string(&request));
	tippy_session_work_for(pq_getmsgint64(&request));
	tenure = pq_getmsgint64(&request);
	serving = true;
	tippy_watch_arm(tippy_serving_watch);
	tippy_repl_work_for_peer();

	InitMaterializedSRF(fcinfo, MAT_SRF_USE_EXPECTED_DESC);
	current_result = (ReturnSetInfo *) fcinfo->resultinfo;

	initStringInfo(&reply);
	if (procedure->internal)
		run_as(BOOTSTRAP_SUPERUSERID, 0, procedure, &request, &reply);
	else
	{
		tippy_repl_expect_tenure(tenure);
		tippy_repl_check_lease(true);
		check_caller();
		run_as_caller(procedure, &request, &reply);
	}

	tippy_ledger_put_trailer(&reply);
	send_message(TransactionIdIsValid(GetTopTransactionIdIfAny()) || tippy_serial_is_here() ? TIPPY_MESSAGE_WROTE :
																							  TIPPY_MESSAGE_READ,
				 &reply);
	return (Datum) 0;
}

bool
tippy_serving_peer(void)
{
	return serving;
}

static void
stop_serving(XactEvent event)
{
	if (serving && (event == XACT_EVENT_COMMIT || event == XACT_EVENT_ABORT || event == XACT_EVENT_PREPARE))
	{
		serving = false;
		tippy_session_work_for(0);

		/* The next to borrow this session must not inherit advisory locks. */
		LockReleaseSession(USER_LOCKMETHOD);
	}
}

void
tippy_call_init(void)
{
	tippy_watch_events(&tippy_serving_watch, stop_serving);
}
