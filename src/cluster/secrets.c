/*
 * secrets.c
 *	  Keep passwords out of pg_settings and the log.
 *
 * pg_monitor may read every setting, in several columns.  So a check hook replaces
 * the value itself, and passes what was written to the assign hook.
 */
#include "postgres.h"

#include "common/string.h"
#include "lib/stringinfo.h"
#include "libpq-fe.h"
#include "storage/fd.h"

#include "cluster/secrets.h"
#include "cluster/settings.h"
#include "common/compat.h"

#define MASK "********"
#define BYTE_ORDER_MARK "\xEF\xBB\xBF"

static char *shown_conninfo;
static const char *real_conninfo; /* NULL if it is the same */
static emit_log_hook_type next_log_hook;

/* Returns NULL if there is nothing to hide.  What libpq cannot parse may hold anything. */
static char *
mask_conninfo(const char *conninfo)
{
	PQconninfoOption *options = PQconninfoParse(conninfo, NULL);
	StringInfoData masked;
	bool has_secret = false;

	if (options == NULL)
		return pstrdup(MASK);
	initStringInfo(&masked);
	for (PQconninfoOption *option = options; option->keyword != NULL; option++)
	{
		bool is_secret = option->dispchar[0] == '*' || strncmp(option->keyword, "scram_", strlen("scram_")) == 0;

		if (option->val == NULL)
			continue;
		appendStringInfo(&masked, "%s%s=%s", masked.len > 0 ? " " : "", option->keyword,
						 is_secret ? MASK : option->val);
		has_secret |= is_secret;
	}
	PQconninfoFree(options);
	return has_secret ? masked.data : NULL;
}

static bool
check_conninfo(char **value, void **extra, GucSource source)
{
	char *masked = mask_conninfo(*value);
	char *copy;

	if (masked == NULL)
		return true;
	copy = tippy_guc_strdup(masked);
	if (copy == NULL)
		return false;
	*extra = *value;
	*value = copy;
	return true;
}

static void
assign_conninfo(const char *value, void *extra)
{
	real_conninfo = extra;
}

/* After a reload, PostgreSQL logs the new value as it stands in the file. */
static void
emit_log(ErrorData *report)
{
	if (real_conninfo != NULL && report->elevel <= LOG && report->message != NULL &&
		strstr(report->message, "tippy.peer_conninfo") != NULL && strstr(report->message, real_conninfo) != NULL)
		report->output_to_server = false;
	else if (next_log_hook != NULL)
		next_log_hook(report);
}

void
tippy_secrets_init(void)
{
	DefineCustomStringVariable("tippy.peer_conninfo", "Further libpq options for connections to peers.", NULL,
							   &shown_conninfo, "", PGC_SIGHUP, GUC_SUPERUSER_ONLY, check_conninfo, assign_conninfo,
							   NULL);
	next_log_hook = emit_log_hook;
	emit_log_hook = emit_log;
}

const char *
tippy_peer_conninfo(void)
{
	/* libpq would quote the part that it cannot parse.  This way it names the setting instead. */
	if (strcmp(shown_conninfo, MASK) == 0)
		return "tippy.peer_conninfo=invalid";
	return real_conninfo != NULL ? real_conninfo : shown_conninfo;
}

bool
tippy_peer_conninfo_has_secret(void)
{
	return real_conninfo != NULL && strcmp(shown_conninfo, MASK) != 0;
}

/* To refuse the value would leave the server without etcd, and so a single one.  etcd.c refuses it later. */
bool
tippy_mask_urls(char **value, void **extra, GucSource source)
{
	char *scheme_end = strstr(*value, "://");
	char *last = strrchr(*value, '@');
	char *first = scheme_end != NULL && scheme_end < strchr(*value, '@') ? scheme_end + strlen("://") : *value;

	if (last != NULL)
		memmove(first, last, strlen(last) + 1);
	return true;
}

char *
tippy_etcd_password(void)
{
	FILE *file = AllocateFile(tippy_etcd_password_file, "r");
	char *line;

	if (file == NULL)
		ereport(ERROR, (errcode_for_file_access(),
						errmsg("could not open tippy.etcd_password_file \"%s\": %m", tippy_etcd_password_file),
						errhint("Name a file that the server can read, with the password of tippy.etcd_user.")));
	line = pg_get_line(file, NULL);
	FreeFile(file);

	if (line == NULL)
		return "";
	(void) pg_strip_crlf(line);
	return strncmp(line, BYTE_ORDER_MARK, strlen(BYTE_ORDER_MARK)) == 0 ? line + strlen(BYTE_ORDER_MARK) : line;
}
