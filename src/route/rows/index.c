/*
 * index.c
 *	  Wrap the insertion callback of a table's indexes.
 *
 * The executor indexes every row that the access method has taken, and has no
 * way to be told not to.  Each index's entry in the relation cache has a routine
 * of its own, which stays in place while the index is open.
 */
#include "postgres.h"

#include "access/amapi.h"
#include "utils/rel.h"

#include "route/rows/far.h"
#include "route/rows/index.h"

typedef struct WrappedRoutine
{
	IndexAmRoutine routine;
	aminsert_function insert;
} WrappedRoutine;

static bool
insert_unless_far(Relation index, Datum *values, bool *nulls, ItemPointer tid, Relation rel, IndexUniqueCheck check,
				  bool unchanged, struct IndexInfo *info)
{
	return tippy_is_far_tid(tid) ||
		   ((WrappedRoutine *) index->rd_indam)->insert(index, values, nulls, tid, rel, check, unchanged, info);
}

void
tippy_index_skip_far(Relation rel)
{
	List *indexes = RelationGetIndexList(rel);
	ListCell *cell;

	foreach (cell, indexes)
	{
		Relation index = RelationIdGetRelation(lfirst_oid(cell));

		if (!RelationIsValid(index))
			continue;
		if (index->rd_indam->aminsert != insert_unless_far)
		{
			WrappedRoutine *wrapped = MemoryContextAlloc(index->rd_indexcxt, sizeof(WrappedRoutine));

			*wrapped = (WrappedRoutine){*index->rd_indam, index->rd_indam->aminsert};
			wrapped->routine.aminsert = insert_unless_far;
			index->rd_indam = &wrapped->routine;
		}
		RelationClose(index);
	}
	list_free(indexes);
}
