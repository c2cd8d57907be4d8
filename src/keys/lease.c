/*
 * lease.c
 *	  The blocks of shared sequences in etcd.
 *
 * A sequence has one record, /<tippy.cluster>/<database>:sequences/<token>, which
 * changes by compare-and-swap.  It lies beside the cluster's records rather than
 * among them, so that a lease makes no agent read the map.  Its fields are those
 * of TippyBlocks, in JSON, and a block is [first, last, holder, origin, counter].
 */
#include "postgres.h"

#include "miscadmin.h"
#include "storage/latch.h"
#include "utils/memutils.h"

#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "cluster/records.h"
#include "common/waits.h"
#include "keys/shelf.h"

#define CHANGE_TIMEOUT_MS 20000
#define DOUBT_RECHECK_MS 100

#define RECORD_FIELDS "{sI sI sI sI sI sI sI sI sI sI sI sI si"

char *
tippy_lease_prefix(void)
{
	return tippy_sequences_prefix(tippy_records()->prefix);
}

static json_t *
to_json(const TippyBlocks *blocks)
{
	json_t *list = tippy_json(json_array());

	for (const TippyBlock *block = blocks->blocks; block < blocks->blocks + blocks->count; block++)
		if (json_array_append_new(list, json_pack("[IIIII]", (json_int_t) block->first, (json_int_t) block->last,
												  (json_int_t) block->holder, (json_int_t) block->origin,
												  (json_int_t) block->counter)) != 0)
			ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("could not build a JSON value")));

	return tippy_json(json_pack(
		RECORD_FIELDS " sO}", "token", (json_int_t) blocks->token, "version", (json_int_t) blocks->version, "born",
		(json_int_t) blocks->born, "era", (json_int_t) blocks->era, "doubt", (json_int_t) blocks->doubt, "increment",
		(json_int_t) blocks->increment, "limit", (json_int_t) blocks->limit, "epoch", (json_int_t) blocks->epoch,
		"start", (json_int_t) blocks->start, "set", (json_int_t) blocks->set, "setter", (json_int_t) blocks->setter,
		"lent", (json_int_t) blocks->lent, "scattered", blocks->scattered, "blocks", list));
}

char *
tippy_blocks_encode(const TippyBlocks *blocks)
{
	return tippy_json_text(to_json(blocks));
}

static bool
from_json(json_t *record, TippyBlocks *blocks)
{
	json_t *list;

	StaticAssertStmt(sizeof(json_int_t) == sizeof(int64), "Jansson's integers must have 64 bits");
	if (json_unpack(record, RECORD_FIELDS " so}", "token", &blocks->token, "version", &blocks->version, "born",
					&blocks->born, "era", &blocks->era, "doubt", &blocks->doubt, "increment", &blocks->increment,
					"limit", &blocks->limit, "epoch", &blocks->epoch, "start", &blocks->start, "set", &blocks->set,
					"setter", &blocks->setter, "lent", &blocks->lent, "scattered", &blocks->scattered, "blocks",
					&list) != 0)
		return false;

	blocks->count = (int) json_array_size(list);
	blocks->blocks = palloc(blocks->count * sizeof(TippyBlock));
	for (int i = 0; i < blocks->count; i++)
	{
		TippyBlock *block = &blocks->blocks[i];

		if (json_unpack(json_array_get(list, i), "[IIIII]", &block->first, &block->last, &block->holder, &block->origin,
						&block->counter) != 0 ||
			block->first > block->last || (i > 0 && block->first <= block[-1].last))
			return false;
	}
	return blocks->increment != 0 && json_is_array(list);
}

TippyBlocks *
tippy_blocks_decode(const char *text)
{
	TippyBlocks *blocks = palloc(sizeof(TippyBlocks));
	json_t *record = json_loads(text, 0, NULL);

	if (record == NULL || !from_json(tippy_json(record), blocks))
		ereport(ERROR, (errcode(ERRCODE_DATA_CORRUPTED),
						errmsg("a record of a sequence under \"%s\" is damaged", tippy_lease_prefix()),
						errhint("Delete it from etcd, and the nodes will write it again.")));
	return blocks;
}

static int64
current_era(void)
{
	return tippy_map()->revision >> TIPPY_ERA_SHIFT;
}

List *
tippy_lease_read(const char *key)
{
	int64 seen = tippy_map()->revision - (current_era() << TIPPY_ERA_SHIFT);
	int64 revision;
	List *pairs = tippy_etcd_read(psprintf("%s%s", tippy_lease_prefix(), key), &revision);

	/* The agent is about to find the same, and to say what to do. */
	if (revision < seen)
		ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
						errmsg("etcd holds older records of sequences than this node has seen")));
	return pairs;
}

TippyNodeSet
tippy_lease_doubt(const TippyBlocks *blocks)
{
	return tippy_map()->primaries & (blocks->era < current_era() ? ~(TippyNodeSet) 0 : blocks->doubt);
}

bool
tippy_lease_write(TippyBlocks *blocks, int64 revision)
{
	TippyEtcdTxn *txn = tippy_etcd_begin(tippy_lease_prefix());

	blocks->era = Max(blocks->era, current_era());
	tippy_etcd_if_modified(txn, tippy_hex(blocks->token), revision);
	tippy_etcd_put(txn, tippy_hex(blocks->token), to_json(blocks), 0);
	return tippy_etcd_commit(txn);
}

void
tippy_lease_delete(TippyToken token)
{
	TippyEtcdTxn *txn = tippy_etcd_begin(tippy_lease_prefix());

	tippy_etcd_delete(txn, tippy_hex(token));
	tippy_etcd_commit(txn);
}

/* NULL if etcd has lost the record or its latest changes, and the nodes have yet to mend that. */
static TippyBlocks *
read_sound(TippyToken token, int64 *revision)
{
	const TippyBlocks *own = tippy_shelf_get(token);
	int64 known = own != NULL ? own->version : 0;
	List *pairs = tippy_lease_read(tippy_hex(token));
	TippyBlocks *blocks;

	if (pairs == NIL)
		return NULL;
	blocks = tippy_blocks_decode(((TippyEtcdPair *) linitial(pairs))->value);
	*revision = ((TippyEtcdPair *) linitial(pairs))->modified;
	return blocks->version >= known && tippy_lease_doubt(blocks) == 0 ? blocks : NULL;
}

TippyBlocks *
tippy_lease_change(TippyToken token, TippyBlocksEdit edit, void *arg)
{
	int64 deadline = tippy_now_ms() + CHANGE_TIMEOUT_MS;

	do
	{
		int64 revision;
		TippyBlocks *blocks = read_sound(token, &revision);

		CHECK_FOR_INTERRUPTS();
		if (blocks == NULL)
		{
			tippy_shelf_ask(true);
			(void) WaitLatch(NULL, WL_TIMEOUT | WL_EXIT_ON_PM_DEATH, DOUBT_RECHECK_MS,
							 tippy_wait_event(TIPPY_WAIT_SEQUENCE_BLOCK));
			continue;
		}
		if (!edit(blocks, arg))
			return blocks;
		blocks->version++;
		blocks->doubt = 0;
		if (tippy_lease_write(blocks, revision))
			return blocks;
	} while (tippy_now_ms() < deadline);

	ereport(ERROR, (errcode(ERRCODE_T_R_SERIALIZATION_FAILURE), errmsg("could not lease values of a shared sequence"),
					errdetail("If etcd has lost its record, every node that holds rows must confirm the new one."),
					errhint("Check that the nodes in tippy.nodes are up, and retry.")));
}
