/*
 * tablespace.c
 *	  ALTER TABLE SET TABLESPACE: copy a table's values, stubs and indexes.
 *
 * PostgreSQL gives the table a new file and leaves its indexes in their old
 * ones.  If the transaction then writes and rolls back, the indexes keep entries
 * for TIDs that the old file never had, and that later rows will get.  On heap
 * that makes index scans fail or return wrong rows.  So here the indexes get new
 * files too, each in its own tablespace, and roll back with the table.
 */
#include "postgres.h"

#include "access/genam.h"
#include "access/table.h"
#include "catalog/catalog.h"
#include "catalog/indexing.h"
#include "utils/syscache.h"

#include "am/internal.h"

static void
renew_index_file(Oid oid)
{
	Relation index = index_open(oid, AccessExclusiveLock);
	Relation catalog = table_open(RelationRelationId, RowExclusiveLock);
	RelFileLocator file = tippy_relation_file(index);
	HeapTuple tuple;

	/* Heap's callback copies pages without looking into them, and schedules the old file's removal. */
	tippy_file_number(file) = GetNewRelFileNumber(index->rd_rel->reltablespace, NULL, index->rd_rel->relpersistence);
	tippy_heap->relation_copy_data(index, &file);

	tuple = SearchSysCacheCopy1(RELOID, ObjectIdGetDatum(oid));
	if (!HeapTupleIsValid(tuple))
		elog(ERROR, "cache lookup failed for index %u", oid);
	((Form_pg_class) GETSTRUCT(tuple))->relfilenode = tippy_file_number(file);
	CatalogTupleUpdate(catalog, &tuple->t_self, tuple);
	RelationAssumeNewRelfilelocator(index);

	heap_freetuple(tuple);
	table_close(catalog, RowExclusiveLock);
	index_close(index, NoLock);
}

/* A TOAST relation has no values, and PostgreSQL moves its index with it. */
void
tippy_copy_to_file(Relation rel, const RelFileLocator *file)
{
	if (tippy_is_tippy_table(rel))
	{
		ListCell *cell;

		tippy_space_check_new(rel, file);
		tippy_space_copy(tippy_space_of(rel), tippy_space_of_file(file, rel->rd_backend), RelationIsPermanent(rel));
		foreach (cell, RelationGetIndexList(rel))
			renew_index_file(lfirst_oid(cell));
	}
	tippy_heap->relation_copy_data(rel, file);
}
