/*
 * identity.c
 *	  The settings tippy.region and tippy.node.
 */
#include "postgres.h"

#include "utils/guc.h"

#include "common/identity.h"

char *tippy_region;
char *tippy_node;
TippyOrigin tippy_my_origin;

/*
 * Refuse a name that could not stand in an etcd key or a transaction's name.
 *
 * This is no check hook, because PostgreSQL answers a failed check of an
 * extension's setting with a warning and the default, and a server must not
 * write rows under a name that it was not given.
 */
void
tippy_check_name(const char *setting, const char *value)
{
	size_t length = strlen(value);

	if (length == 0 || length >= NAMEDATALEN || strspn(value, TIPPY_NAME_CHARACTERS) != length)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("invalid value for parameter \"%s\": \"%s\"", setting, value),
				 errhint("Use 1 to %d ASCII letters, digits, underscores, hyphens and periods.", NAMEDATALEN - 1)));
}

void
tippy_identity_init(void)
{
	DefineCustomStringVariable("tippy.region", "Name of this server's region.", NULL, &tippy_region, "local",
							   PGC_POSTMASTER, 0, NULL, NULL, NULL);
	DefineCustomStringVariable("tippy.node", "Name of this server, unique in its cluster.", NULL, &tippy_node, "node1",
							   PGC_POSTMASTER, 0, NULL, NULL, NULL);
	tippy_check_name("tippy.region", tippy_region);
	tippy_check_name("tippy.node", tippy_node);
	tippy_my_origin = tippy_origin_from_names(tippy_region, tippy_node);
}
