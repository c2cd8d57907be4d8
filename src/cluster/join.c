/*
 * join.c
 *	  Register a node, and take it out of the records again.
 *
 * Registering reserves a name, an id and origins, and nothing depends on the
 * node yet.  admit.c has the next step.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/htup_details.h"
#include "access/table.h"
#include "access/xlog.h"
#include "catalog/pg_class.h"
#include "catalog/pg_database.h"
#include "commands/dbcommands.h"
#include "commands/defrem.h"
#include "mb/pg_wchar.h"
#include "miscadmin.h"
#include "port/pg_bitutils.h"
#include "storage/bufmgr.h"
#include "utils/builtins.h"
#include "utils/fmgroids.h"
#include "utils/lsyscache.h"
#include "utils/syscache.h"

#include "cluster/join.h"
#include "cluster/mapfile.h"
#include "cluster/monotonic.h"
#include "cluster/protocol.h"
#include "cluster/settings.h"
#include "cluster/spans.h"
#include "common/compat.h"
#include "common/identity.h"
#include "common/waits.h"
#include "store/shard.h"

/* Admission writes two keys for each, and etcd allows a transaction 128. */
#define MAX_ORIGINS_OF_NODE 32

#define FAILOVER_PATIENCE_MS 10000
#define FAILOVER_RECHECK_MS 250
#define MAX_ATTEMPTS 100

#ifdef WORDS_BIGENDIAN
#define BYTE_ORDER_NAME "big-endian"
#else
#define BYTE_ORDER_NAME "little-endian"
#endif

/* The database's LC_COLLATE, LC_CTYPE and provider. */
static char *
describe_locale(void)
{
	HeapTuple tuple = SearchSysCache1(DATABASEOID, ObjectIdGetDatum(MyDatabaseId));
	const AttrNumber columns[] = {Anum_pg_database_datcollate, Anum_pg_database_datctype, TIPPY_ANUM_DATABASE_LOCALE};
	StringInfoData locale;

	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for database %u", MyDatabaseId);
	initStringInfo(&locale);
	appendStringInfoChar(&locale, ((Form_pg_database) GETSTRUCT(tuple))->datlocprovider);
	for (size_t i = 0; i < lengthof(columns); i++)
	{
		bool isnull;
		Datum name = SysCacheGetAttr(DATABASEOID, tuple, columns[i], &isnull);

		if (isnull)
			continue;

		/* "en_US.UTF-8" and "en_US.utf8" are one locale. */
		appendStringInfoChar(&locale, '/');
		for (const char *c = tippy_escape(TextDatumGetCString(name)); *c != '\0'; c++)
			if (*c != '-')
				appendStringInfoChar(&locale, (char) pg_ascii_tolower(*c));
	}
	ReleaseSysCache(tuple);
	return locale.data;
}

/* Values travel as they are stored, and every node must compare them alike. */
static json_t *
my_traits(void)
{
	char *architecture = psprintf("%d-bit " BYTE_ORDER_NAME ", aligned to %d", SIZEOF_VOID_P * 8, MAXIMUM_ALIGNOF);

	return tippy_json(json_pack("{ss ss ss}", "encoding", GetDatabaseEncodingName(), "locale", describe_locale(),
								"architecture", architecture));
}

static void
check_trait(const TippyRecords *records, const char *name, const char *hint)
{
	const char *mine = json_string_value(json_object_get(my_traits(), name));
	const char *theirs = tippy_records_trait(records, name);

	if (theirs != NULL && strcmp(mine, theirs) != 0)
		ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
						errmsg("this database's %s is \"%s\", but that of the cluster's members is \"%s\"", name, mine,
							   theirs),
						errhint("%s", hint)));
}

static bool
has_pages(Form_pg_class class)
{
	Relation table;
	bool found;

	if (class->relpersistence != RELPERSISTENCE_PERMANENT || !RELKIND_HAS_STORAGE(class->relkind))
		return false;
	table = try_table_open(class->oid, AccessShareLock);
	if (table == NULL)
		return false;
	found = RelationGetNumberOfBlocks(table) > 0;
	table_close(table, AccessShareLock);
	return found;
}

/* Empty tables do not count: an earlier attempt to join may have left the cluster's. */
static bool
may_have_rows(void)
{
	Oid method = get_table_am_oid("tippy", true);
	bool found = false;
	Relation classes;
	ScanKeyData key;
	SysScanDesc scan;
	HeapTuple tuple;

	if (!OidIsValid(method))
		return false;
	classes = table_open(RelationRelationId, AccessShareLock);
	ScanKeyInit(&key, Anum_pg_class_relam, BTEqualStrategyNumber, F_OIDEQ, ObjectIdGetDatum(method));
	scan = systable_beginscan(classes, InvalidOid, false, NULL, 1, &key);
	while (!found && (tuple = systable_getnext(scan)) != NULL)
		found = has_pages((Form_pg_class) GETSTRUCT(tuple));
	systable_endscan(scan);
	table_close(classes, AccessShareLock);
	return found;
}

/*
 * The origins that this database brings: the server's present one, and its old
 * ones if there can be rows of them.  Many servers were once "local"/"node1".
 */
static TippyOriginRecord *
my_origins(int *count)
{
	int nlocal = 0;
	TippyLocalOrigin *local = may_have_rows() ? tippy_local_origins(&nlocal) : NULL;
	TippyOriginRecord *origins = palloc0((nlocal + 1) * sizeof(*origins));

	origins[0].origin = tippy_my_origin;
	namestrcpy(&origins[0].region, tippy_region);
	namestrcpy(&origins[0].node, tippy_node);
	*count = 1;
	for (int i = 0; i < nlocal; i++)
		if (local[i].origin != tippy_my_origin)
			origins[(*count)++] = (TippyOriginRecord){local[i].origin, local[i].region, local[i].node};
	return origins;
}

/*
 * Can the node that has our name be forgotten?  It can if it was never admitted
 * and is not running elsewhere.  So can an only member that was on this very
 * server: its database was dropped while etcd could not be told.
 */
static bool
is_leftover(const TippyRecords *records, TippyNodeId id)
{
	const TippyMember *member = &records->members[id];
	bool here = member->server == tippy_server_id() && strcmp(records->map.nodes[id].address, tippy_advertise) == 0;

	if (records->map.admitted & TIPPY_NODE_BIT(id))
		return here && tippy_records_others(records, id) == 0;
	return here || member->lease == 0;
}

/* May an empty database take a member's place, as after the loss of its disk?  Its shards must be elsewhere. */
static bool
is_replaceable(const TippyRecords *records, TippyNodeId id)
{
	return id != TIPPY_NO_NODE && records->map.nodes[id].phase == TIPPY_LOG_DEPOSED &&
		   records->members[id].lease == 0 && strcmp(NameStr(records->map.nodes[id].region), tippy_region) == 0 &&
		   !may_have_rows();
}

static void
check_origins(const TippyRecords *records, TippyNodeId leftover)
{
	int count;
	TippyOriginRecord *origins = my_origins(&count);

	if (count > MAX_ORIGINS_OF_NODE || records->norigins + count > TIPPY_MAX_CLUSTER_ORIGINS)
		ereport(ERROR, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
						errmsg("this server has run under too many names to join"),
						errdetail("A node can bring %d origins, and a cluster can have %d.", MAX_ORIGINS_OF_NODE,
								  TIPPY_MAX_CLUSTER_ORIGINS),
						errhint("Join with a new server, and move the tables with pg_dump.")));

	for (int i = 0; i < count; i++)
	{
		const TippyOriginRecord *taken = NULL;

		for (int j = 0; j < records->norigins; j++)
			if (tippy_origins_collide(records->origins[j].origin, origins[i].origin))
				taken = &records->origins[j];

		/* A node may take up the names, and so the origin, of one that was removed. */
		if (taken == NULL ||
			(taken->owner == TIPPY_NO_NODE ? taken->origin == origins[i].origin : taken->owner == leftover))
			continue;
		ereport(ERROR,
				(errcode(ERRCODE_DUPLICATE_OBJECT),
				 errmsg("the origin id of node \"%s\" in region \"%s\" is taken by member \"%s\"",
						NameStr(origins[i].node), NameStr(origins[i].region),
						NameStr(taken->owner != TIPPY_NO_NODE ? records->map.nodes[taken->owner].name : taken->node)),
				 errdetail("That member has the keys of node \"%s\" in region \"%s\", which have the same id.",
						   NameStr(taken->node), NameStr(taken->region)),
				 i == 0 ? errhint("Choose another tippy.node and restart the server.") :
						  errhint("Join with an empty database, and move these tables with pg_dump.")));
	}
}

/* Raises if we cannot register.  Returns a node that must be forgotten first, or is to be replaced, if any. */
static TippyNodeId
check_records(const TippyRecords *records)
{
	TippyNodeId namesake = tippy_records_find_node(records, tippy_node);

	if (namesake != TIPPY_NO_NODE && !is_leftover(records, namesake) && !is_replaceable(records, namesake))
		ereport(ERROR,
				(errcode(ERRCODE_DUPLICATE_OBJECT),
				 errmsg("node name \"%s\" is already taken in the cluster", tippy_node),
				 errdetail("It belongs to a database that joined at %s, and this one does not have its data.",
						   records->map.nodes[namesake].address),
				 errhint("Choose another tippy.node and restart the server.  An empty database can replace a member "
						 "once that has been failed over.  If the whole cluster is gone, delete the "
						 "keys under \"%s\" in etcd.",
						 records->prefix)));
	if (namesake != TIPPY_NO_NODE && tippy_records_others(records, namesake) == 0)
		return namesake;

	foreach_node_id (id, tippy_records_others(records, namesake))
		if (strcmp(records->map.nodes[id].address, tippy_advertise) == 0 &&
			((records->map.admitted & TIPPY_NODE_BIT(id)) || !is_leftover(records, id)))
			ereport(ERROR, (errcode(ERRCODE_DUPLICATE_OBJECT),
							errmsg("address %s is already taken by node \"%s\"", tippy_advertise,
								   NameStr(records->map.nodes[id].name)),
							errhint("Set tippy.advertise to the host:port at which peers reach this server.")));

	check_trait(records, "encoding", "Create the database with the members' ENCODING.");
	check_trait(records, "locale", "Create the database with the members' LOCALE_PROVIDER, LC_COLLATE and LC_CTYPE.");
	check_trait(records, "architecture", "Use a server with the members' word size and byte order.");
	check_origins(records, namesake);
	tippy_protocol_check_members(records);

	if (namesake == TIPPY_NO_NODE && records->map.members == ~UINT64CONST(0))
		ereport(ERROR, (errcode(ERRCODE_CONFIGURATION_LIMIT_EXCEEDED),
						errmsg("a cluster can have at most %d nodes", TIPPY_MAX_NODES)));
	return namesake;
}

/* The member that has our name may have been lost only a moment ago, so give its failover time. */
void
tippy_join_check(void)
{
	char *prefix = tippy_records_prefix(tippy_cluster, get_database_name(MyDatabaseId));
	int64 deadline = tippy_now_ms() + tippy_failure_timeout + FAILOVER_PATIENCE_MS;

	for (;;)
	{
		TippyRecords *records = tippy_records_read(prefix);
		TippyNodeId id = tippy_records_find_node(records, tippy_node);

		if (id == TIPPY_NO_NODE || !tippy_failover || is_replaceable(records, id) || tippy_now_ms() >= deadline ||
			(records->map.nodes[id].trusted == 0 && records->map.nodes[id].phase < TIPPY_LOG_SEALED))
		{
			check_records(records);
			return;
		}
		pfree(records);
		tippy_nap(FAILOVER_RECHECK_MS, TIPPY_WAIT_CLUSTER);
	}
}

static bool
remove_node(TippyRecords *records, TippyNodeId id)
{
	TippyEtcdTxn *txn = tippy_records_begin(records);

	if (tippy_records_others(records, id) == 0)
	{
		TippyEtcdTxn sequences = {tippy_sequences_prefix(records->prefix), txn->conditions, txn->writes};

		tippy_etcd_delete_all(txn);
		tippy_etcd_delete_all(&sequences);
	}
	else if (!(records->map.admitted & TIPPY_NODE_BIT(id)))
		tippy_records_forget_node(txn, records, id);
	else
	{
		/* It stays a primary, so that statements that need its rows fail instead of missing them. */
		records->members[id].dropped = true;
		tippy_records_put_node(txn, records, id);
		tippy_records_next_roster(txn, records);
	}
	return tippy_etcd_commit(txn);
}

void
tippy_join_leave(const char *prefix, const char *token)
{
	for (int attempt = 0; attempt < MAX_ATTEMPTS; attempt++)
	{
		TippyRecords *records = tippy_records_read(prefix);
		TippyNodeId found = TIPPY_NO_NODE;

		foreach_node_id (id, records->map.members)
			if (strcmp(records->members[id].token, token) == 0)
				found = id;
		if (found == TIPPY_NO_NODE || remove_node(records, found))
			return;
	}
	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("the cluster's records keep changing")));
}

bool
tippy_join_register(int64 lease, TippyMembership *membership)
{
	const char *dbname = get_database_name(MyDatabaseId);
	TippyRecords *records = tippy_records_read(tippy_records_prefix(tippy_cluster, dbname));
	TippyNodeId id = check_records(records);
	bool replaces = is_replaceable(records, id);
	TippyOriginRecord *origins;
	TippyEtcdTxn *txn;
	TippyMember *member;
	TippyNode *node;
	int norigins;

	if (id != TIPPY_NO_NODE && !replaces)
	{
		remove_node(records, id);
		return false;
	}

	txn = tippy_records_begin(records);
	if (records->charter[0] == '\0')
		tippy_records_found(txn, records, my_traits());
	else
		tippy_records_next_roster(txn, records);

	/*
	 * A replacement is admitted already, and comes back as the deposed member would
	 * have.  A node that was away during a removal may still have files under the
	 * removed node's id.
	 */
	if (replaces)
		tippy_records_put_log(txn, records, id);
	else
		id = pg_rightmost_one_pos64(~(records->map.members | records->retired) != 0 ?
										~(records->map.members | records->retired) :
										~records->map.members);
	node = &records->map.nodes[id];
	namestrcpy(&node->name, tippy_node);
	namestrcpy(&node->region, tippy_region);
	strlcpy(node->address, tippy_advertise, TIPPY_ADDRESS_LEN);
	node->state = replaces ? TIPPY_NODE_DOWN : TIPPY_NODE_JOINING;
	member = &records->members[id];
	strlcpy(member->token, tippy_new_token(), TIPPY_TOKEN_LEN);
	member->dropped = false;
	member->server = tippy_server_id();
	member->backup = tippy_backup_id();
	member->timeline = GetWALInsertionTimeLine();
	tippy_records_put_node(txn, records, id);
	tippy_records_put_alive(txn, records, id, lease);

	origins = my_origins(&norigins);
	for (int i = 0; i < norigins; i++)
	{
		const TippyOriginRecord *known = tippy_records_find_origin(records, origins[i].origin);

		origins[i].floor = known != NULL ? known->floor : 0;
		origins[i].owner = id;
		tippy_records_put_origin(txn, records, &origins[i]);
	}

	namestrcpy(&membership->cluster, tippy_cluster);
	namestrcpy(&membership->database, dbname);
	membership->region = node->region;
	membership->node = node->name;
	namestrcpy(&membership->cluster_id, records->cluster_id);
	namestrcpy(&membership->token, member->token);
	membership->database_oid = MyDatabaseId;
	membership->bound = replaces;
	return tippy_etcd_commit(txn);
}
