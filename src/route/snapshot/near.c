/*
 * near.c
 *	  Choose, for tippy.read = nearest, which node shows each primary's rows.
 *
 * The choice is made once for a statement, from what pulse.c last learned, and so
 * without asking anyone.  A copy will do if it has all that its primary had
 * committed tippy.max_staleness ago, and when this session last wrote there.
 */
#include "postgres.h"

#include <limits.h>

#include "access/xact.h"
#include "commands/explain.h"
#include "miscadmin.h"
#include "utils/fmgrprotos.h"
#include "utils/guc.h"

#include "am/am.h"
#include "cluster/database.h"
#include "cluster/monotonic.h"
#include "cluster/placement.h"
#include "common/compat.h"
#include "common/shared.h"
#include "common/watch.h"
#include "repl/progress.h"
#include "route/snapshot/near.h"
#include "route/xact/participant.h"

#define IN_USE_MS 5000

typedef enum ReadMode
{
	READ_LATEST,
	READ_NEAREST
} ReadMode;

/* One for each member database. */
typedef struct Freshness
{
	TippyMoment of[TIPPY_MAX_NODES][TIPPY_MAX_NODES]; /* by holder, then primary */
	int64 in_use_until;								  /* in tippy_now_ms() */
} Freshness;

static int read_mode;
static int max_staleness_ms;

static Freshness *freshness;
static LWLock *freshness_lock;

static const TippyPlacement *own_rows;
static TippyNodeSet shown;

static TippyNodeSet ending_writes;
static TippyMoment written_at[TIPPY_MAX_NODES];

static Freshness *
my_freshness(void)
{
	TippyDatabase *database = tippy_database_find(MyDatabaseId);

	return database != NULL ? &freshness[database - tippy_cluster_shared->databases] : NULL;
}

static TippyMoment *
freshness_on(TippyNodeId holder)
{
	Freshness *shared = my_freshness();

	return shared != NULL ? shared->of[holder] : NULL;
}

void
tippy_near_note_use(void)
{
	static int64 next_note;
	int64 now = tippy_now_ms();
	Freshness *shared;

	if (now < next_note || (shared = my_freshness()) == NULL)
		return;
	next_note = now + IN_USE_MS / 10;
	LWLockAcquire(freshness_lock, LW_EXCLUSIVE);
	shared->in_use_until = now + IN_USE_MS;
	LWLockRelease(freshness_lock);
}

bool
tippy_near_is_in_use(void)
{
	Freshness *shared = my_freshness();
	bool in_use;

	LWLockAcquire(freshness_lock, LW_SHARED);
	in_use = shared != NULL && tippy_now_ms() < shared->in_use_until;
	LWLockRelease(freshness_lock);
	return in_use;
}

void
tippy_near_set_freshness(TippyNodeId holder, const TippyMoment *fresh)
{
	TippyMoment *shared = freshness_on(holder);

	LWLockAcquire(freshness_lock, LW_EXCLUSIVE);
	if (shared != NULL)
		memcpy(shared, fresh, sizeof(freshness->of[holder]));
	LWLockRelease(freshness_lock);
}

void
tippy_near_get_freshness(TippyNodeId holder, TippyMoment *fresh)
{
	TippyMoment *shared = freshness_on(holder);

	LWLockAcquire(freshness_lock, LW_SHARED);
	for (TippyNodeId primary = 0; primary < TIPPY_MAX_NODES; primary++)
		fresh[primary] = shared != NULL ? shared[primary] : 0;
	LWLockRelease(freshness_lock);
}

bool
tippy_near_is_wanted(void)
{
	LOCAL_FCINFO(call, 0);

	if (read_mode != READ_NEAREST || MyBackendType != B_BACKEND || !tippy_cluster_is_open() || tippy_rows_are_moving())
		return false;
	InitFunctionCallInfoData(*call, NULL, 0, InvalidOid, NULL, NULL);
	return DatumGetInt32(pg_trigger_depth(call)) == 0;
}

/* Those of the wanted primaries of which a node has a copy that will do. */
static TippyNodeSet
usable_copies(TippyNodeId holder, TippyNodeSet wanted)
{
	TippyMoment oldest = max_staleness_ms > 0 ? tippy_moment_now() - (int64) max_staleness_ms * 1000 : 0;
	TippyMoment fresh[TIPPY_MAX_NODES];
	TippyNodeSet usable = 0;

	tippy_near_get_freshness(holder, fresh);
	foreach_node_id (primary, wanted)
		if (fresh[primary] > Max(oldest, written_at[primary]) && tippy_repl_holds_copy(holder, primary))
			usable |= TIPPY_NODE_BIT(primary);
	return usable;
}

/* This node's copy comes first, then a primary in the region, then a neighbour's copy. */
TippyNear *
tippy_near_choose(MemoryContext context)
{
	TippyNear *near = MemoryContextAllocZero(context, sizeof(TippyNear));
	const TippyMap *map = tippy_map();
	TippyNodeId self = map->self;
	TippyNodeSet wanted = map->primaries & ~TIPPY_NODE_BIT(self) & ~tippy_participants_written();
	TippyNodeSet neighbours =
		map->primaries & tippy_region_of(map, self) & ~TIPPY_NODE_BIT(self) & ~tippy_silent_nodes();

	tippy_near_note_use();
	near->copies[self] = usable_copies(self, wanted);
	wanted &= ~near->copies[self] & ~neighbours;
	foreach_node_id (node, neighbours)
	{
		near->copies[node] = usable_copies(node, wanted);
		wanted &= ~near->copies[node];

		/* A neighbour that is asked always shows its own rows. */
		if (near->copies[node] != 0)
			near->copies[self] &= ~TIPPY_NODE_BIT(node);
	}
	return near;
}

void
tippy_near_check(TippyNodeSet copies)
{
	foreach_node_id (primary, copies)
		if (!tippy_repl_holds_copy(tippy_map()->self, primary))
			ereport(ERROR,
					(errcode(ERRCODE_T_R_SERIALIZATION_FAILURE),
					 errmsg("the copy of node \"%s\" is being replaced", NameStr(tippy_map()->nodes[primary].name)),
					 errhint("The statement will use another if it is retried.")));
}

TippyNodeSet
tippy_near_servers(const TippyNear *near, TippyNodeSet primaries)
{
	TippyNodeSet servers = 0;

	for (TippyNodeId node = 0; near != NULL && node < TIPPY_MAX_NODES; node++)
		if (near->copies[node] & primaries)
		{
			servers |= TIPPY_NODE_BIT(node);
			primaries &= ~near->copies[node];
		}
	return servers | primaries;
}

void
tippy_near_explain(const TippyNear *near, TippyNodeSet primaries, ExplainState *es)
{
	const TippyMap *map = tippy_map();
	List *copies = NIL;

	for (TippyNodeId node = 0; near != NULL && node < TIPPY_MAX_NODES; node++)
		foreach_node_id (primary, near->copies[node] & primaries)
			copies = lappend(copies,
							 psprintf("%s on %s", NameStr(map->nodes[primary].name), NameStr(map->nodes[node].name)));
	if (copies != NIL)
		ExplainPropertyList("Copies", copies, es);
}

void
tippy_near_show(TippyNodeSet copies)
{
	shown = copies;
}

static bool
is_shown(const TippyKey *key)
{
	TippyNodeId primary;

	if (own_rows->is_primary(key))
		return true;
	return shown != 0 && (primary = tippy_row_primary(key)) != TIPPY_NO_NODE && (shown & TIPPY_NODE_BIT(primary));
}

static void
on_transaction_event(XactEvent event)
{
	if (event != XACT_EVENT_COMMIT && event != XACT_EVENT_ABORT)
		return;
	if (event == XACT_EVENT_COMMIT)
		ending_writes |= tippy_participants_written();
	if (tippy_participant_committed() != TIPPY_NO_NODE)
		ending_writes |= TIPPY_NODE_BIT(tippy_participant_committed());
}

/* This runs after the second phase. */
static void
after_transaction(bool committed)
{
	foreach_node_id (node, ending_writes)
		written_at[node] = tippy_moment_next();
	ending_writes = 0;
}

static Size
freshness_size(void)
{
	return TIPPY_MAX_DATABASES * sizeof(Freshness);
}

static void
start_freshness(void *memory, LWLockPadded *locks)
{
	freshness = memory;
	freshness_lock = &locks[0].lock;
}

void
tippy_near_init(void)
{
	static const TippySharedArea area = {"tippy freshness", 1, freshness_size, start_freshness};
	static const struct config_enum_entry modes[] = {
		{"latest", READ_LATEST, false}, {"nearest", READ_NEAREST, false}, {NULL, 0, false}};
	static TippyPlacement placement;

	DefineCustomEnumVariable("tippy.read", "Sets whether queries read primaries or the nearest copies.",
							 "A copy may lag by up to tippy.max_staleness.", &read_mode, READ_LATEST, modes,
							 PGC_USERSET, 0, NULL, NULL, NULL);
	DefineCustomIntVariable("tippy.max_staleness", "Sets how far a copy may lag and still be read.",
							"Zero means no bound.", &max_staleness_ms, 5000, 0, INT_MAX, PGC_USERSET, GUC_UNIT_MS, NULL,
							NULL, NULL);
	tippy_shared_request(&area);
	tippy_watch_events(&tippy_participants_watch, on_transaction_event);
	tippy_watch_release(&tippy_participants_watch, after_transaction);

	own_rows = tippy_placement;
	placement = *own_rows;
	placement.is_primary = is_shown;
	tippy_placement = &placement;
}
