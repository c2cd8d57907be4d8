/*
 * connect.c
 *	  Connect to a peer as the settings say.
 */
#include "postgres.h"

#include "lib/stringinfo.h"
#include "libpq-fe.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"

#include "cluster/cluster.h"
#include "cluster/secrets.h"
#include "common/identity.h"

#define HOST_CHARACTERS "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-.:%"

/* Whatever ALTER DATABASE has set for clients, a peer's session keeps its role, and does not time out. */
#define PEER_OPTIONS \
	"-c role=none -c statement_timeout=0 -c idle_session_timeout=0 -c idle_in_transaction_session_timeout=0"

/* Split "host:port" or "[host]:port".  The host needs TIPPY_ADDRESS_LEN bytes. */
static bool
split_address(const char *address, char *host, const char **port)
{
	const char *colon = strrchr(address, ':');
	bool bracketed = address[0] == '[';
	size_t length;
	long number;

	if (colon == NULL || colon == address || strlen(address) >= TIPPY_ADDRESS_LEN || (bracketed && colon[-1] != ']'))
		return false;
	length = colon - address - (bracketed ? 2 : 0);
	strlcpy(host, address + (bracketed ? 1 : 0), length + 1);
	*port = colon + 1;
	number = strtol(*port, NULL, 10);

	return length > 0 && strspn(host, HOST_CHARACTERS) == length && (bracketed || strchr(host, ':') == NULL) &&
		   strspn(*port, "0123456789") == strlen(*port) && number >= 1 && number <= PG_UINT16_MAX;
}

bool
tippy_is_address(const char *address)
{
	char host[TIPPY_ADDRESS_LEN];
	const char *port;

	return split_address(address, host, &port);
}

/* Those of tippy.peer_conninfo come second, so that they can change one of ours without dropping the rest. */
static void
put_options(StringInfo out)
{
	PQconninfoOption *parsed = PQconninfoParse(tippy_peer_conninfo(), NULL);

	appendStringInfoString(out, PEER_OPTIONS);
	for (PQconninfoOption *option = parsed; option != NULL && option->keyword != NULL; option++)
		if (strcmp(option->keyword, "options") == 0 && option->val != NULL)
			appendStringInfo(out, " %s", option->val);
	PQconninfoFree(parsed);
}

/*
 * libpq expands only the first "dbname" as a connection string, and later
 * keywords override earlier ones, so a database's name stays a name.
 */
PGconn *
tippy_connect_start(const char *address, const char *dbname, const char *purpose)
{
	const char *keywords[] = {"dbname",			 "options",			 "host", "port", "dbname",
							  "client_encoding", "application_name", NULL};
	const char *values[lengthof(keywords)];
	char host[TIPPY_ADDRESS_LEN];
	char application[NAMEDATALEN];
	StringInfoData options;
	PGconn *connection;

	if (!split_address(address, host, &values[3]))
		elog(ERROR, "invalid address of a node: \"%s\"", address);
	initStringInfo(&options);
	put_options(&options);
	snprintf(application, sizeof(application), "tippy %s from %s", purpose, tippy_node);

	values[0] = tippy_peer_conninfo()[0] != '\0' ? tippy_peer_conninfo() : "postgresql://";
	values[1] = options.data;
	values[2] = host;
	values[4] = dbname;

	/* Both sides have one encoding, and this asks for no conversion from it. */
	values[5] = pg_encoding_to_char(OidIsValid(MyDatabaseId) ? GetDatabaseEncoding() : PG_SQL_ASCII);
	values[6] = application;
	values[7] = NULL;
	connection = PQconnectStartParams(keywords, values, true);
	pfree(options.data);
	return connection;
}
