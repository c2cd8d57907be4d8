/*
 * shared.h
 *	  Which relations and other objects every node of a cluster has.
 *
 * A table that holds rows says so by its access method.  All else is listed in
 * tippy.shared_objects, the registry.
 */
#ifndef TIPPY_REPL_SHARED_H
#define TIPPY_REPL_SHARED_H

#include "catalog/objectaddress.h"
#include "catalog/pg_class.h"

/* Would the rows of such a relation be replicated, if tippy were its access method? */
static inline bool
tippy_class_can_replicate(const FormData_pg_class *class)
{
	return class->relkind == RELKIND_RELATION && class->relpersistence == RELPERSISTENCE_PERMANENT;
}

/* For a table or view of any kind, or a sequence that is no identity column's.  Needs no lock, nor a cluster. */
extern bool tippy_relation_is_shared(Oid relid);

/* The same for a table alone, partitioned or not. */
extern bool tippy_table_is_shared(Oid relid);

/* Likewise, but false outside a cluster. */
extern bool tippy_is_shared_relid(Oid table);

/* InvalidOid while the extension is being created or dropped. */
extern Oid tippy_registry_relid(void);

extern bool tippy_is_registered(const ObjectAddress *object);

/* "received" says that joining created the object, and may drop it to start over. */
extern void tippy_register_object(const ObjectAddress *object, bool received);
extern void tippy_forget_object(const ObjectAddress *object);

/* Pointers to ObjectAddress.  Leaves out what was dropped while the server ran outside its cluster. */
extern List *tippy_registered_objects(bool only_received);

#endif /* TIPPY_REPL_SHARED_H */
