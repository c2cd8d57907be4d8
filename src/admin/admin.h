/*
 * admin.h
 *	  What the status views have in common.
 */
#ifndef TIPPY_ADMIN_H
#define TIPPY_ADMIN_H

#include "lib/stringinfo.h"

#include "cluster/cluster.h"
#include "common/key.h"

/* The names behind an origin, as text; false if it is unknown here. */
extern bool tippy_origin_names(TippyOrigin origin, Datum *region, Datum *node);

/* Those of the nodes that are neither this one nor silent. */
extern TippyNodeSet tippy_answering_peers(const TippyMap *map, TippyNodeSet nodes);

/* Run a query for one value on each node.  Returns the values by node, empty where none came in time. */
extern StringInfoData *tippy_ask_nodes(TippyNodeSet nodes, const char *query, int timeout_ms);

#endif /* TIPPY_ADMIN_H */
