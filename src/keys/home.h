/*
 * home.h
 *	  Which column places a shared table's rows, and where its values lead.
 */
#ifndef TIPPY_HOME_H
#define TIPPY_HOME_H

#include "utils/relcache.h"

#include "cluster/cluster.h"

extern void tippy_keys_init(void);

/*
 * The first column of type tippy.key, else the serial or identity column of the
 * primary key, else InvalidAttrNumber.  Cached; a change invalidates the relation.
 */
extern AttrNumber tippy_home_of(Relation rel);

/* Is this the function of an "=" by which a home column can be looked up? */
extern bool tippy_home_equality(Oid function);

/*
 * The one node that can hold rows with this home value, or TIPPY_NO_NODE if all
 * must be asked.  The value is not null, and has the type of either side of such
 * an "=", or a domain over it.  The caller has locked the table.  Never waits.
 */
extern TippyNodeId tippy_home_node(Oid table, Datum value, Oid type);

/* All that can hold such rows: one node, two while their shard moves, or every primary. */
extern TippyNodeSet tippy_home_nodes(Oid table, Datum value, Oid type);

/*
 * The shard key for a row that is about to be written with this value in its
 * home column; false if the value names no shard.  An integer that no sequence
 * has issued may have to wait for etcd, but a second call for it does not.
 */
extern bool tippy_home_key(Relation rel, Datum value, TippyKey *key);

/* The node for new rows that no value places: this one, unless tippy.write_region is set. */
extern TippyNodeId tippy_write_node(void);

/* Has the owner declared, by the type tippy.random_uuid, that this unique index's new keys need no check? */
extern bool tippy_index_is_random(Relation rel, Relation index);

#endif /* TIPPY_HOME_H */
