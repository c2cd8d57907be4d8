/*
 * reply.c
 *	  Write, read and report replies.
 */
#include "postgres.h"

#include "libpq/pqformat.h"
#include "utils/memutils.h"

#include "peer/reply.h"

#define REPLY_HEADER_SIZE 5

/* The position in the statement is left out: the user never saw that statement. */
static const char report_fields[] = {
	PG_DIAG_SEVERITY_NONLOCALIZED, PG_DIAG_SQLSTATE,		  PG_DIAG_MESSAGE_PRIMARY, PG_DIAG_MESSAGE_DETAIL,
	PG_DIAG_MESSAGE_HINT,		   PG_DIAG_INTERNAL_POSITION, PG_DIAG_INTERNAL_QUERY,  PG_DIAG_CONTEXT,
	PG_DIAG_SCHEMA_NAME,		   PG_DIAG_TABLE_NAME,		  PG_DIAG_COLUMN_NAME,	   PG_DIAG_DATATYPE_NAME,
	PG_DIAG_CONSTRAINT_NAME,
};

static const struct
{
	const char *what; /* followed by the node's name */
	const char *cure;
} faults[] = {
	[TIPPY_FAULT_UNREACHABLE] = {"could not reach node",
								 "Check that the node is running and admits tippy.peer_conninfo, then retry."},
	[TIPPY_FAULT_LOST] = {"lost the connection to node", "Check that the node is running, then retry."},
	[TIPPY_FAULT_ALL_LENT] = {"could not get a connection to node",
							  "Retry, or raise tippy.peer_connections here and max_connections on that node."},
	[TIPPY_FAULT_CANCELLED] = {"gave up waiting for a connection to node", "Retry the transaction."},
	[TIPPY_FAULT_NO_WORKER] = {"could not talk to node", "See this server's log for the reason, then retry."},
};

static void
put_reply(StringInfo message, TippyReplyKind kind, const char *body, int length)
{
	pq_sendbyte(message, kind);
	pq_sendint32(message, length);
	appendBinaryStringInfo(message, body, length);
}

bool
tippy_reply_put_row(StringInfo message, const PGresult *result)
{
	int length = PQnfields(result) > 0 ? PQgetlength(result, 0, 0) : 0;

	if ((Size) message->len + REPLY_HEADER_SIZE + length >= MaxAllocSize)
		return false;
	put_reply(message, TIPPY_REPLY_ROW, length > 0 ? PQgetvalue(result, 0, 0) : "", length);
	return true;
}

void
tippy_reply_put_report(StringInfo message, TippyReplyKind kind, const PGresult *result)
{
	StringInfoData body;

	initStringInfo(&body);
	for (size_t i = 0; i < lengthof(report_fields); i++)
	{
		const char *text = PQresultErrorField(result, report_fields[i]);

		if (text)
			appendStringInfo(&body, "%c%s%c", report_fields[i], text, '\0');
	}
	put_reply(message, kind, body.data, body.len);
	pfree(body.data);
}

void
tippy_reply_put_end(StringInfo message)
{
	put_reply(message, TIPPY_REPLY_END, "", 0);
}

void
tippy_reply_put_broken(StringInfo message, TippyLinkFault fault, bool unsent, const char *why)
{
	int length = (int) strlen(why) + 1;

	pq_sendbyte(message, TIPPY_REPLY_BROKEN);
	pq_sendint32(message, 2 + length);
	pq_sendbyte(message, fault);
	pq_sendbyte(message, unsent);
	appendBinaryStringInfo(message, why, length);
}

static int
severity_level(const char *severity)
{
	static const struct
	{
		const char *name;
		int level;
	} levels[] = {{"DEBUG", DEBUG1}, {"LOG", LOG}, {"INFO", INFO}, {"NOTICE", NOTICE}, {"WARNING", WARNING}};

	for (size_t i = 0; i < lengthof(levels); i++)
		if (strcmp(severity, levels[i].name) == 0)
			return levels[i].level;
	return ERROR;
}

/* The result points into the body. */
static ErrorData *
get_report(StringInfo body)
{
	ErrorData *error = palloc0(sizeof(ErrorData));

	error->elevel = NOTICE;
	while (body->cursor < body->len)
	{
		int code = pq_getmsgbyte(body);
		char *text = unconstify(char *, pq_getmsgrawstring(body));

		switch (code)
		{
			case PG_DIAG_SEVERITY_NONLOCALIZED:
				error->elevel = severity_level(text);
				break;
			case PG_DIAG_SQLSTATE:
				if (strlen(text) == 5)
					error->sqlerrcode = MAKE_SQLSTATE(text[0], text[1], text[2], text[3], text[4]);
				break;
			case PG_DIAG_MESSAGE_PRIMARY:
				error->message = text;
				break;
			case PG_DIAG_MESSAGE_DETAIL:
				error->detail = text;
				break;
			case PG_DIAG_MESSAGE_HINT:
				error->hint = text;
				break;
			case PG_DIAG_INTERNAL_POSITION:
				error->internalpos = (int) strtol(text, NULL, 10);
				break;
			case PG_DIAG_INTERNAL_QUERY:
				error->internalquery = text;
				break;
			case PG_DIAG_CONTEXT:
				error->context = text;
				break;
			case PG_DIAG_SCHEMA_NAME:
				error->schema_name = text;
				break;
			case PG_DIAG_TABLE_NAME:
				error->table_name = text;
				break;
			case PG_DIAG_COLUMN_NAME:
				error->column_name = text;
				break;
			case PG_DIAG_DATATYPE_NAME:
				error->datatype_name = text;
				break;
			case PG_DIAG_CONSTRAINT_NAME:
				error->constraint_name = text;
				break;
			default:
				elog(ERROR, "unexpected field %d in a peer's report", code);
		}
	}
	return error;
}

static const char *
node_name(TippyNodeId node)
{
	return NameStr(tippy_map()->nodes[node].name);
}

static void
get_broken(StringInfo body, TippyNodeId node, TippyReply *reply)
{
	TippyLinkFault fault = pq_getmsgbyte(body);
	ErrorData *error = palloc0(sizeof(ErrorData));

	reply->unsent = pq_getmsgbyte(body);
	reply->error = error;
	error->elevel = ERROR;
	error->sqlerrcode = ERRCODE_T_R_SERIALIZATION_FAILURE;
	error->message = psprintf("%s \"%s\"", faults[fault].what, node_name(node));
	error->detail = pstrdup(pq_getmsgrawstring(body));
	error->hint = pstrdup(faults[fault].cure);
}

void
tippy_reply_get(StringInfo message, TippyNodeId node, TippyReply *reply)
{
	StringInfoData body = {0};

	*reply = (TippyReply){.kind = pq_getmsgbyte(message)};
	body.len = (int) pq_getmsgint(message, 4);
	if (reply->kind == TIPPY_REPLY_END)
		return;

	body.maxlen = body.len + 1;
	body.data = palloc(body.maxlen);
	pq_copymsgbytes(message, body.data, body.len);
	body.data[body.len] = '\0';

	if (reply->kind == TIPPY_REPLY_ROW)
		reply->data = body;
	else if (reply->kind == TIPPY_REPLY_BROKEN)
		get_broken(&body, node, reply);
	else
		reply->error = get_report(&body);
}

void
tippy_link_report(int elevel, TippyNodeId node, const TippyReply *reply)
{
	ErrorData error = *reply->error;

	error.elevel = elevel;
	error.filename = __FILE__;
	error.lineno = __LINE__;
	error.funcname = __func__;

	/* The message of a broken link names the node already. */
	if (reply->kind != TIPPY_REPLY_BROKEN)
		error.context = psprintf("%s%son node \"%s\"", error.context ? error.context : "", error.context ? "\n" : "",
								 node_name(node));
	ThrowErrorData(&error);
}
