/*
 * plans.c
 *	  What the planner needs to know of a tippy table.
 */
#include "postgres.h"

#include <math.h>

#include "access/sysattr.h"
#include "access/table.h"
#include "catalog/pg_am.h"
#include "optimizer/optimizer.h"
#include "optimizer/pathnode.h"
#include "optimizer/paths.h"
#include "optimizer/plancat.h"
#include "optimizer/restrictinfo.h"
#include "storage/bufmgr.h"

#include "am/internal.h"

/* The room that a row takes in a heap page beyond its data, and that a stub takes in all. */
#define ROW_OVERHEAD (MAXALIGN(SizeofHeapTupleHeader) + sizeof(ItemIdData))
#define STUB_WIDTH (ROW_OVERHEAD + sizeof(TippyKey) + sizeof(uint64))
#define PAGE_ROOM (BLCKSZ - SizeOfPageHeaderData)

/* What the planner assumes of a heap table that was never vacuumed or analyzed. */
#define UNKNOWN_TABLE_PAGES 10

static set_rel_pathlist_hook_type next_pathlist_hook;

/*
 * Report the pages that the rows would fill on heap.  A scan reads that many
 * bytes, and counting only the stubs' pages would make it look too cheap.
 */
static void
estimate_size(Relation rel, int32 *widths, BlockNumber *pages, double *rows, double *all_visible)
{
	double width = (double) get_rel_data_width(rel, widths) + ROW_OVERHEAD;
	double rows_per_page = Max(floor(PAGE_ROOM / width), 1);
	double stubs_per_page = floor((double) PAGE_ROOM / STUB_WIDTH);
	double stub_pages;
	double row_pages;

	tippy_heap->relation_estimate_size(rel, widths, pages, rows, all_visible);
	if (*pages == 0)
		return;

	/* Heap gives its true size, unless it has never been analyzed. */
	stub_pages = rel->rd_rel->reltuples < 0 ? RelationGetNumberOfBlocks(rel) : *pages;

	/* The last page may be nearly empty. */
	row_pages = Max(floor((stub_pages - 1) * stubs_per_page / rows_per_page) + 1, 1);
	if (rel->rd_rel->reltuples >= 0 && rel->rd_rel->relpages > 0)
		row_pages = Max(row_pages, ceil(*rows / rows_per_page));
	else
	{
		if (rel->rd_rel->reltuples < 0 && !rel->rd_rel->relhassubclass)
			row_pages = Max(row_pages, UNKNOWN_TABLE_PAGES);
		*rows = row_pages * rows_per_page;
	}
	*pages = (BlockNumber) Min(row_pages, MaxBlockNumber);
}

/* Does the query need a system column of this table that comes from a row's stub? */
static bool
needs_stub(RelOptInfo *rel)
{
	Bitmapset *columns = NULL;
	int first;

	pull_varattnos((Node *) rel->reltarget->exprs, rel->relid, &columns);
	pull_varattnos((Node *) extract_actual_clauses(rel->baserestrictinfo, false), rel->relid, &columns);
	columns = bms_del_member(columns, TableOidAttributeNumber - FirstLowInvalidHeapAttributeNumber);
	first = bms_next_member(columns, -1);
	return first >= 0 && first + FirstLowInvalidHeapAttributeNumber < 0;
}

static bool
may_reorder(Path *path)
{
	IndexPath *scan = (IndexPath *) path;

	return IsA(path, IndexPath) && scan->indexorderbys != NIL &&
		   (scan->indexinfo->relam == GIST_AM_OID || scan->indexinfo->relam == SPGIST_AM_OID);
}

static bool
is_tippy_entry(RangeTblEntry *entry)
{
	Relation rel = table_open(entry->relid, NoLock);
	bool result = tippy_is_tippy_table(rel);

	table_close(rel, NoLock);
	return result;
}

/*
 * A nearest-neighbour scan sets rows aside when the index only estimates their
 * distances, and puts back just the columns unless the slot is heap's.  So a
 * query that needs more of a row than that gets a sort instead.
 */
static void
avoid_reordering(PlannerInfo *root, RelOptInfo *rel, Index index, RangeTblEntry *entry)
{
	bool removed = false;
	ListCell *cell;

	foreach (cell, rel->pathlist)
		if (may_reorder(lfirst(cell)) && needs_stub(rel) && is_tippy_entry(entry))
		{
			rel->pathlist = foreach_delete_current(rel->pathlist, cell);
			removed = true;
		}

	/* The paths that went may have displaced others. */
	if (removed)
	{
		foreach (cell, rel->indexlist)
			lfirst_node(IndexOptInfo, cell)->amcanorderbyop = false;
		add_path(rel, create_seqscan_path(root, rel, rel->lateral_relids, 0));
		create_index_paths(root, rel);
	}
	if (next_pathlist_hook != NULL)
		next_pathlist_hook(root, rel, index, entry);
}

void
tippy_plans_init(TableAmRoutine *routine)
{
	routine->relation_estimate_size = estimate_size;
	next_pathlist_hook = set_rel_pathlist_hook;
	set_rel_pathlist_hook = avoid_reordering;
}
