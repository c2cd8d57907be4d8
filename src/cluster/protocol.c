/*
 * protocol.c
 *	  Keep nodes that cannot understand each other apart.
 *
 * The later of two such nodes refuses to serve, and the cluster goes on as if it
 * had stayed down.  Two that start at the same moment refuse each other's messages.
 */
#include "postgres.h"

#include "cluster/protocol.h"

#define CURE "Install the other nodes' version of tippy here, or stop all nodes and upgrade them together."

void
tippy_protocol_check(int version)
{
	if (version != TIPPY_PROTOCOL_VERSION)
		ereport(ERROR, (errcode(ERRCODE_PROTOCOL_VIOLATION),
						errmsg("the calling node speaks version %d of tippy's protocol, and this one version %d",
							   version, TIPPY_PROTOCOL_VERSION),
						errhint(CURE)));
}

void
tippy_protocol_check_members(const TippyRecords *records)
{
	foreach_node_id (id, records->map.members)
	{
		const TippyMember *member = &records->members[id];

		if (member->lease != 0 && member->protocol != TIPPY_PROTOCOL_VERSION)
			ereport(ERROR, (errcode(ERRCODE_OBJECT_NOT_IN_PREREQUISITE_STATE),
							errmsg("node \"%s\" speaks version %d of tippy's protocol, and this server version %d",
								   NameStr(records->map.nodes[id].name), member->protocol, TIPPY_PROTOCOL_VERSION),
							errhint(CURE)));
	}
}
