/*
 * catalog.h
 *	  Views in PostgreSQL's catalogs.
 *
 * A view is a materialized view whose access method is tippy_view, which is heap
 * under another name.  So its definition is dumped, shared in a cluster and
 * protected by dependencies like any other.  Nothing here takes a lock on it.
 */
#ifndef TIPPY_VIEW_CATALOG_H
#define TIPPY_VIEW_CATALOG_H

#include "access/htup.h"
#include "nodes/parsenodes.h"
#include "utils/relcache.h"

#include "common/scope.h"

#define TIPPY_VIEW_METHOD "tippy_view"
#define TIPPY_MAX_VIEWS 100

/* Grows whenever something that a view rests on may have changed. */
extern uint64 tippy_view_generation;

extern void tippy_view_catalog_init(void);

/* NULL stands for the default access method. */
extern bool tippy_is_view_method(const char *method);

extern bool tippy_is_view_relation(Oid relid);
extern Oid tippy_view_owner(Oid view);
extern Query *tippy_view_query(Oid view);

/* Lists of OIDs: all of the database's, those that read a table or a parent of it, and those that call a function. */
extern List *tippy_all_views(void);
extern List *tippy_views_over(Oid relid);
extern List *tippy_views_calling(Oid function);

/* What the query of any kind of view names, with the children of tables, and what ordinary views among them read. */
extern List *tippy_relations_read_by(Oid relid);

/* The rows of pg_inherits that name a table's parents, copied. */
extern List *tippy_links_to_parents(Oid relid);
extern Oid tippy_link_parent(HeapTuple link);

/* The OIDs of a domain's own constraints, in order. */
extern List *tippy_domain_constraints(Oid domain);

/* Is this an index by which the worker can find the rows of its view? */
extern bool tippy_is_row_index(Oid index);

/* Act as a view's owner, with its search_path, until tippy_scope_end(). */
extern void tippy_view_become_owner(TippyRoleScope *scope, Oid view);

#endif /* TIPPY_VIEW_CATALOG_H */
