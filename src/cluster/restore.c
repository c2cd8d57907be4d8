/*
 * restore.c
 *	  Fill an etcd that has lost a cluster's records from the members' disks.
 *
 * A node stores records before it acts on them, and acts on no others.  So the
 * newest copy among all members covers all that has happened, and whatever etcd
 * had beyond it was never used.
 *
 * The new etcd counts its revisions from the start, so the records begin a new
 * era, which keeps revisions growing.  The charter notes where each era ended:
 * a node that was not asked, and turns out to have seen more, is refused.
 */
#include "postgres.h"

#include "catalog/pg_type.h"
#include "commands/dbcommands.h"
#include "libpq-fe.h"
#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/array.h"
#include "utils/builtins.h"

#include "cluster/lineage.h"
#include "cluster/mapfile.h"
#include "cluster/membership.h"
#include "cluster/monotonic.h"
#include "cluster/restore.h"
#include "cluster/settings.h"
#include "common/identity.h"
#include "common/waits.h"

#define PEER_TIMEOUT_MS 10000

/* etcd allows a transaction 128 operations. */
#define PUTS_PER_TRANSACTION 100

/* Names the caller that is writing the records, until the charter completes them. */
#define GUARD_KEY "restoring"

/* What a member answers: one of these, and then the text of its file. */
#define ETCD_HAS_THEM '+'
#define ETCD_LACKS_THEM '-'
#define ETCD_MISLED_IT '~' /* it has them, but another node has found them outdated */

typedef struct Copy
{
	const char *node;
	TippyRecords *records;
	List *pairs;
	bool in_etcd; /* the node's etcd is at least as new */
	bool misled;  /* it may have been written by an old etcd */
} Copy;

PG_FUNCTION_INFO_V1(tippy_stored_records);
PG_FUNCTION_INFO_V1(tippy_restore_etcd);

static char *
my_prefix(void)
{
	return tippy_records_prefix(tippy_cluster, get_database_name(MyDatabaseId));
}

static bool
is_as_new(const TippyRecords *these, const TippyRecords *those)
{
	return strcmp(these->cluster_id, those->cluster_id) == 0 && these->roster >= those->roster &&
		   these->changed >= those->changed;
}

TippyRecords *
tippy_restore_read(const char *prefix)
{
	int64 revision;
	List *pairs = tippy_etcd_read(prefix, &revision);
	ListCell *cell;

	foreach (cell, pairs)
		if (strcmp(((TippyEtcdPair *) lfirst(cell))->key, "cluster") == 0)
			return tippy_records_decode(prefix, pairs, revision);
	return tippy_records_decode(prefix, NIL, revision);
}

static char *
describe_own_copy(void)
{
	char *prefix = my_prefix();
	char *text = tippy_mapfile_text(MyDatabaseId);
	TippyRecords *stored = text != NULL ? tippy_mapfile_parse(text, prefix, NULL) : NULL;
	TippyRecords *present;

	if (!tippy_has_etcd() || !tippy_in_cluster())
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("this database is not in a cluster"),
						errhint("Set tippy.etcd to make this server a node.")));
	if (stored == NULL)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("node \"%s\" has no copy of the cluster's records", tippy_node),
						errhint("Call tippy.restore_etcd() on another node, and name this one in \"gone\".")));
	present = tippy_restore_read(prefix);
	if (!is_as_new(present, stored) || !tippy_lineage_continues(present))
		return psprintf("%c%s", ETCD_LACKS_THEM, text);
	return psprintf("%c%s", present->outdated ? ETCD_MISLED_IT : ETCD_HAS_THEM, text);
}

Datum
tippy_stored_records(PG_FUNCTION_ARGS)
{
	PG_RETURN_TEXT_P(cstring_to_text(describe_own_copy()));
}

static bool
await_socket(PGconn *connection, int event, int64 deadline)
{
	int ready = 0;

	while (!(ready & event) && tippy_now_ms() < deadline)
	{
		ready = WaitLatchOrSocket(MyLatch, event | WL_LATCH_SET | WL_TIMEOUT | WL_EXIT_ON_PM_DEATH,
								  PQsocket(connection), tippy_ms_until(deadline), tippy_wait_event(TIPPY_WAIT_PEER));
		ResetLatch(MyLatch);
		CHECK_FOR_INTERRUPTS();
	}
	return (ready & event) != 0;
}

/* Returns NULL if it fails, with the reason in the connection unless the time ran out. */
static char *
fetch_copy(PGconn *connection)
{
	int64 deadline = tippy_now_ms() + PEER_TIMEOUT_MS;
	PostgresPollingStatusType status = PGRES_POLLING_WRITING;
	char *answer = NULL;
	PGresult *result;

	for (; status != PGRES_POLLING_OK; status = PQconnectPoll(connection))
		if (PQstatus(connection) == CONNECTION_BAD ||
			!await_socket(connection, status == PGRES_POLLING_READING ? WL_SOCKET_READABLE : WL_SOCKET_WRITEABLE,
						  deadline))
			return NULL;

	if (!PQsendQuery(connection, "SELECT tippy.stored_records()"))
		return NULL;
	while (PQisBusy(connection))
		if (!await_socket(connection, WL_SOCKET_READABLE, deadline) || !PQconsumeInput(connection))
			return NULL;

	result = PQgetResult(connection);
	if (PQresultStatus(result) == PGRES_TUPLES_OK && PQntuples(result) == 1)
		answer = pstrdup(PQgetvalue(result, 0, 0));
	PQclear(result);
	return answer;
}

/* On a connection of its own, for a node without its records runs no workers. */
static char *
ask_member(const TippyNode *node)
{
	PGconn *connection = tippy_connect_start(node->address, get_database_name(MyDatabaseId), "restore");
	char *volatile answer = NULL;

	PG_TRY();
	{
		answer = fetch_copy(connection);
		if (answer == NULL)
			ereport(ERROR, (errcode(ERRCODE_CONNECTION_FAILURE),
							errmsg("could not get the records that node \"%s\" has stored", NameStr(node->name)),
							PQerrorMessage(connection)[0] != '\0' ?
								errdetail_internal("%s", pchomp(PQerrorMessage(connection))) :
								errdetail("No reply arrived within %d ms.", PEER_TIMEOUT_MS),
							errhint("Start the node.  If it is gone, name it in the argument \"gone\".")));
	}
	PG_FINALLY();
	{
		PQfinish(connection);
	}
	PG_END_TRY();
	return answer;
}

static Copy
parse_copy(const char *node, const char *answer, const char *cluster_id)
{
	Copy copy = {.node = node, .in_etcd = answer[0] == ETCD_HAS_THEM, .misled = answer[0] == ETCD_MISLED_IT};

	if (answer[0] != '\0')
		copy.records = tippy_mapfile_parse(answer + 1, my_prefix(), &copy.pairs);
	if (copy.records == NULL || strcmp(copy.records->cluster_id, cluster_id) != 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("the records that node \"%s\" has stored are not this cluster's", node),
						errhint("Name the node in the argument \"gone\".")));
	return copy;
}

static bool
is_listed(List *names, const char *name)
{
	ListCell *cell;

	foreach (cell, names)
		if (strcmp(lfirst(cell), name) == 0)
			return true;
	return false;
}

/* The next member that the records name and "done" does not, or NULL. */
static const TippyNode *
next_to_ask(const TippyRecords *records, List *done)
{
	foreach_node_id (id, records->map.admitted)
		if (!records->members[id].dropped && !is_listed(done, NameStr(records->map.nodes[id].name)))
			return &records->map.nodes[id];
	return NULL;
}

static bool
is_better(const Copy *copy, const Copy *best)
{
	if (copy->misled != best->misled)
		return best->misled;
	return !is_as_new(best->records, copy->records) || (copy->in_etcd && is_as_new(copy->records, best->records));
}

/* A newer copy may name more members, so go on until the newest has none left. */
static Copy
find_newest(List *gone)
{
	List *done = lappend(list_copy(gone), tippy_node);
	char *own = describe_own_copy();
	TippyMembership membership = {0};
	const TippyNode *node;
	Copy newest;

	if (tippy_membership_read(&membership))
		tippy_membership_verify(&membership, get_database_name(MyDatabaseId));
	newest = parse_copy(tippy_node, own, NameStr(membership.cluster_id));

	while ((node = next_to_ask(newest.records, done)) != NULL)
	{
		char *name = pstrdup(NameStr(node->name));
		Copy copy = parse_copy(name, ask_member(node), NameStr(membership.cluster_id));

		done = lappend(done, name);
		if (is_better(&copy, &newest))
			newest = copy;
	}
	return newest;
}

static void
commit_step(TippyEtcdTxn *txn)
{
	if (!tippy_etcd_commit(txn))
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("the records in etcd changed while they were being restored"),
						errhint("Call tippy.restore_etcd() again, on one node only.")));
}

static TippyEtcdTxn *
begin_step(const char *prefix, const json_t *guard)
{
	TippyEtcdTxn *txn = tippy_etcd_begin(prefix);

	tippy_etcd_if_created(txn, "cluster", 0);
	if (guard != NULL)
		tippy_etcd_if_value(txn, GUARD_KEY, tippy_json_text(guard));
	return txn;
}

/* Nodes take no notice before the charter is there, so that comes last. */
void
tippy_restore_replace(const TippyRecords *present, TippyRecords *stored, List *pairs)
{
	json_t *guard = tippy_json(json_string(tippy_new_token()));
	TippyEtcdTxn *txn = tippy_records_begin(present);
	ListCell *cell;

	tippy_etcd_delete_all(txn);
	commit_step(txn);

	txn = begin_step(present->prefix, NULL);
	tippy_etcd_put(txn, GUARD_KEY, guard, 0);
	foreach (cell, pairs)
	{
		const TippyEtcdPair *pair = lfirst(cell);

		if (strcmp(pair->key, "cluster") != 0)
			tippy_etcd_put(txn, pair->key, tippy_json(json_loads(pair->value, JSON_DECODE_ANY, NULL)), 0);
		if (foreach_current_index(cell) % PUTS_PER_TRANSACTION == 0)
		{
			commit_step(txn);
			txn = begin_step(present->prefix, guard);
		}
	}
	tippy_etcd_delete(txn, GUARD_KEY);
	tippy_records_next_era(txn, stored);
	commit_step(txn);
}

static List *
names_in(ArrayType *array)
{
	List *names = NIL;
	Datum *values;
	int count;

	deconstruct_array(array, TEXTOID, -1, false, TYPALIGN_INT, &values, NULL, &count);
	for (int i = 0; i < count; i++)
		names = lappend(names, TextDatumGetCString(values[i]));
	return names;
}

/* A refused agent tries again within a second. */
void
tippy_restore_await(int64 changed_before)
{
	TippyDatabase *database = tippy_membership_entry();
	int64 deadline = tippy_now_ms() + PEER_TIMEOUT_MS;

	while (database->refused || tippy_records()->changed <= changed_before)
		if (!tippy_database_wait(database, deadline))
		{
			tippy_database_report(WARNING, database, "this node has not taken up the restored records yet");
			break;
		}
	ConditionVariableCancelSleep();
}

void
tippy_restore_check_cluster(const TippyRecords *present, const TippyRecords *stored)
{
	if (present->charter[0] != '\0' && strcmp(present->cluster_id, stored->cluster_id) != 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("etcd holds another cluster's records under \"%s\"", present->prefix),
						errdetail("Its members are %s.", tippy_node_names(&present->map, present->map.members)),
						errhint("If a new node has founded that cluster by mistake, drop the extension there.")));
}

Datum
tippy_restore_etcd(PG_FUNCTION_ARGS)
{
	Copy newest = find_newest(names_in(PG_GETARG_ARRAYTYPE_P(0)));
	TippyRecords *present = tippy_restore_read(newest.records->prefix);

	tippy_restore_check_cluster(present, newest.records);
	if (!present->outdated && is_as_new(present, newest.records) && newest.in_etcd)
		ereport(ERROR,
				(errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE), errmsg("etcd has not lost the cluster's records")));
	if (newest.in_etcd)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("node \"%s\" reaches an etcd that still has the cluster's records", newest.node),
						errhint("Give all nodes the same tippy.etcd.")));

	tippy_restore_replace(present, newest.records, newest.pairs);
	ereport(LOG, (errmsg("restored the records of \"%s\" in etcd from node \"%s\"", present->prefix, newest.node)));
	tippy_restore_await(newest.records->changed);
	PG_RETURN_TEXT_P(cstring_to_text(newest.node));
}
