/*
 * etcd.c
 *	  Speak etcd's version 3 protocol through its JSON gateway.
 *
 * The gateway writes keys and values in base64 and 64-bit integers as strings,
 * and omits every field that has its default value.  It ignores fields that it
 * does not know, so a misspelled condition would silently hold.
 */
#include "postgres.h"

#include "common/base64.h"
#include "lib/stringinfo.h"
#include "nodes/value.h"

#include "cluster/etcd.h"
#include "cluster/http.h"
#include "cluster/monotonic.h"
#include "cluster/secrets.h"
#include "cluster/settings.h"

#define MAX_ENDPOINTS 16
#define CALL_TIMEOUT_MS 3000
#define REVOKE_TIMEOUT_MS 300
#define REWATCH_INTERVAL_MS 250
#define TIMINGS 3
#define QUOTED_BYTES 200

/* The gRPC codes with which etcd turns a request away, before acting on it, for want of a good token. */
#define CODE_INVALID_ARGUMENT 3
#define CODE_PERMISSION_DENIED 7
#define CODE_UNAUTHENTICATED 16

#define CODE_OUT_OF_RANGE 11

typedef struct Failure
{
	char *message;
	int code; /* 0 unless etcd answered */
} Failure;

/* The endpoint that answered last, as an index into endpoints(). */
static int preferred;
static int64 next_watch;

static void
release_json(void *value)
{
	json_decref(value);
}

json_t *
tippy_json(json_t *value)
{
	MemoryContextCallback *callback;

	if (value == NULL)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("could not build a JSON value")));
	callback = palloc(sizeof(*callback));
	callback->func = release_json;
	callback->arg = value;
	MemoryContextRegisterResetCallback(CurrentMemoryContext, callback);
	return value;
}

char *
tippy_json_text(const json_t *value)
{
	size_t flags = JSON_COMPACT | JSON_SORT_KEYS | JSON_ENCODE_ANY;
	size_t length = json_dumpb(value, NULL, 0, flags);
	char *text = palloc0(length + 1);

	if (length == 0 || json_dumpb(value, text, length, flags) != length)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("could not write a JSON value")));
	return text;
}

static char *
encode(const char *text)
{
	int length = (int) strlen(text);
	int room = pg_b64_enc_len(length);
	char *encoded = palloc0(room + 1);

	if (pg_b64_encode((const void *) text, length, encoded, room) < 0)
		elog(ERROR, "could not encode %d bytes in base64", length);
	return encoded;
}

static char *
decode(const json_t *field)
{
	int length = (int) json_string_length(field);
	int room = pg_b64_dec_len(length);
	char *text = palloc0(room + 1);

	if (length > 0 && pg_b64_decode(json_string_value(field), length, (void *) text, room) < 0)
		ereport(ERROR, (errcode(ERRCODE_PROTOCOL_VIOLATION), errmsg("etcd sent invalid base64")));
	return text;
}

static int64
get_integer(const json_t *object, const char *name)
{
	const char *text = json_string_value(json_object_get(object, name));

	return text != NULL ? strtoll(text, NULL, 10) : 0;
}

static char *
integer_text(int64 value)
{
	return psprintf(INT64_FORMAT, value);
}

static json_t *
prefix_range(const char *prefix)
{
	char *end = pstrdup(prefix);

	end[strlen(end) - 1]++;
	return tippy_json(json_pack("{ss ss}", "key", encode(prefix), "range_end", encode(end)));
}

/* The URLs in tippy.etcd, without final slashes. */
static List *
endpoints(void)
{
	List *urls = NIL;
	char *rest;

	if (strchr(tippy_etcd, '@') != NULL)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE), errmsg("tippy.etcd cannot hold a user name or a password"),
				 errhint("Set tippy.etcd_user and tippy.etcd_password_file instead.")));

	for (char *url = strtok_r(pstrdup(tippy_etcd), ", \t", &rest); url; url = strtok_r(NULL, ", \t", &rest))
	{
		if (strstr(url, "://") == NULL)
			url = psprintf("http://%s", url);
		if (strncmp(url, "http://", strlen("http://")) != 0 && strncmp(url, "https://", strlen("https://")) != 0)
		{
			urls = NIL;
			break;
		}
		if (url[strlen(url) - 1] == '/')
			url[strlen(url) - 1] = '\0';
		urls = lappend(urls, url);
	}

	if (urls == NIL || list_length(urls) > MAX_ENDPOINTS)
		ereport(ERROR,
				(errcode(ERRCODE_INVALID_PARAMETER_VALUE),
				 errmsg("invalid value for parameter \"%s\": \"%s\"", "tippy.etcd", tippy_etcd),
				 errhint("List 1 to %d URLs, such as 'http://10.0.0.1:2379,http://10.0.0.2:2379'.", MAX_ENDPOINTS)));
	return urls;
}

static char *
preferred_endpoint(void)
{
	return list_nth(endpoints(), preferred);
}

static char *
method_url(const char *endpoint, const char *method)
{
	return psprintf("%s/v3/%s", endpoint, method);
}

/* Every good answer has a header; a streaming method wraps it in "result". */
static json_t *
post(const char *endpoint, const char *method, const char *body, Failure *failure)
{
	char *text = tippy_http_post(method_url(endpoint, method), body, CALL_TIMEOUT_MS, &failure->message);
	json_t *answer = text != NULL ? json_loads(text, JSON_DISABLE_EOF_CHECK, NULL) : NULL;
	const char *message;

	failure->code = 0;
	if (text == NULL)
		return NULL;
	if (answer != NULL)
		tippy_json(answer);
	if (json_object_get(answer, "result") != NULL)
		answer = json_object_get(answer, "result");
	if (json_is_object(json_object_get(answer, "header")))
		return answer;

	if (json_is_object(json_object_get(answer, "error")))
		answer = json_object_get(answer, "error");
	message = json_string_value(json_object_get(answer, "message"));
	failure->message = message != NULL ? pstrdup(message) :
										 psprintf("the answer is not from etcd's JSON gateway: \"%.*s\"",
												  (int) Min(strcspn(text, "\r\n"), QUOTED_BYTES), text);
	failure->code =
		(int) json_integer_value(json_object_get(answer, json_object_get(answer, "code") ? "code" : "grpc_code"));
	return NULL;
}

static bool
is_turned_away(const Failure *failure)
{
	return failure->code == CODE_UNAUTHENTICATED || failure->code == CODE_PERMISSION_DENIED ||
		   (failure->code == CODE_INVALID_ARGUMENT &&
			(strstr(failure->message, "auth") || strstr(failure->message, "user")));
}

static bool
log_in(const char *endpoint, Failure *failure)
{
	json_t *request = json_pack("{ss ss}", "name", tippy_etcd_user, "password", tippy_etcd_password());
	json_t *answer;

	if (request == NULL)
		ereport(ERROR, (errcode(ERRCODE_CONFIG_FILE_ERROR),
						errmsg("tippy.etcd_user, or the text in tippy.etcd_password_file, is not in UTF-8")));
	tippy_http_authorize(NULL);
	answer = post(endpoint, "auth/authenticate", tippy_json_text(tippy_json(request)), failure);
	if (answer != NULL)
		tippy_http_authorize(json_string_value(json_object_get(answer, "token")));
	return answer != NULL;
}

/*
 * A token is fetched when etcd asks for one, which also serves when it expires or etcd restarts.
 * It is dropped when a request fails otherwise: a token names a place in etcd's log, and an etcd
 * that has lost its data does not refuse it, but waits for its log to get that far.
 */
static json_t *
post_as_user(const char *endpoint, const char *method, const char *body, Failure *failure)
{
	json_t *answer = post(endpoint, method, body, failure);

	if (answer == NULL && is_turned_away(failure) && tippy_etcd_user[0] != '\0' && log_in(endpoint, failure))
		answer = post(endpoint, method, body, failure);
	else if (answer == NULL && failure->code != CODE_OUT_OF_RANGE && tippy_etcd_user[0] != '\0')
		tippy_http_authorize(NULL);
	return answer;
}

/* Returns NULL only for a request that names a revision which etcd does not have. */
static json_t *
call(const char *method, const json_t *request)
{
	List *urls = endpoints();
	char *body = tippy_json_text(request);
	StringInfoData failures;
	bool turned_away = false;

	initStringInfo(&failures);
	for (int attempt = 0; attempt < list_length(urls); attempt++)
	{
		const char *endpoint = list_nth(urls, preferred);
		Failure failure;
		json_t *answer = post_as_user(endpoint, method, body, &failure);

		if (answer != NULL || (failure.code == CODE_OUT_OF_RANGE && json_object_get(request, "revision") != NULL))
			return answer;
		appendStringInfo(&failures, "%s%s: %s.", attempt > 0 ? "\n" : "", endpoint, failure.message);
		turned_away |= is_turned_away(&failure);
		preferred = (preferred + 1) % list_length(urls);
		tippy_http_stream_close();
	}

	if (turned_away)
		ereport(ERROR, (errcode(ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION),
						errmsg("could not log in to etcd"), errdetail_internal("%s", failures.data),
						errhint("Check tippy.etcd_user and tippy.etcd_password_file, and that the user may read and "
								"write the keys that begin with \"/%s/\".",
								tippy_cluster)));
	ereport(ERROR,
			(errcode(ERRCODE_SQLCLIENT_UNABLE_TO_ESTABLISH_SQLCONNECTION), errmsg("could not reach etcd"),
			 errdetail_internal("%s", failures.data),
			 errhint("Check that etcd is running and has a quorum, and that tippy.etcd lists its client URLs.")));
}

int
tippy_etcd_count_members(void)
{
	json_t *members = json_object_get(call("cluster/member/list", tippy_json(json_pack("{}"))), "members");
	int count = 0;

	for (size_t i = 0; i < json_array_size(members); i++)
		count += !json_is_true(json_object_get(json_array_get(members, i), "isLearner"));
	return count;
}

/* A serializable read is answered by the member that gets it. */
int
tippy_etcd_count_within(const char *key, int64 round_trip_us)
{
	char *body = tippy_json_text(tippy_json(json_pack("{ss sb}", "key", encode(key), "serializable", true)));
	List *near = NIL;
	ListCell *cell;

	foreach (cell, endpoints())
	{
		for (int i = 0; i < TIMINGS; i++)
		{
			int64 began = tippy_now_us();
			Failure failure;
			json_t *answer = post_as_user(lfirst(cell), "kv/range", body, &failure);
			const char *id = json_string_value(json_object_get(json_object_get(answer, "header"), "member_id"));

			if (id == NULL)
				break;
			if (tippy_now_us() - began <= round_trip_us)
			{
				near = list_append_unique(near, makeString(pstrdup(id)));
				break;
			}
		}
	}
	return list_length(near);
}

static TippyEtcdPair *
decode_pair(const char *prefix, const json_t *item)
{
	TippyEtcdPair *pair = palloc(sizeof(*pair));
	char *key = decode(json_object_get(item, "key"));

	if (strncmp(key, prefix, strlen(prefix)) != 0)
		ereport(ERROR, (errcode(ERRCODE_PROTOCOL_VIOLATION), errmsg("etcd sent a key that was not asked for")));
	pair->key = key + strlen(prefix);
	pair->value = decode(json_object_get(item, "value"));
	pair->created = get_integer(item, "create_revision");
	pair->modified = get_integer(item, "mod_revision");
	pair->lease = get_integer(item, "lease");
	return pair;
}

static List *
decode_pairs(const char *prefix, const json_t *answer)
{
	json_t *found = json_object_get(answer, "kvs");
	List *pairs = NIL;

	for (size_t i = 0; i < json_array_size(found); i++)
		pairs = lappend(pairs, decode_pair(prefix, json_array_get(found, i)));
	return pairs;
}

List *
tippy_etcd_read(const char *prefix, int64 *revision)
{
	json_t *answer = call("kv/range", prefix_range(prefix));

	*revision = get_integer(json_object_get(answer, "header"), "revision");
	return decode_pairs(prefix, answer);
}

bool
tippy_etcd_read_past(const char *prefix, int64 revision, List **pairs)
{
	json_t *request = prefix_range(prefix);
	json_t *answer;

	if (json_object_set_new(request, "revision", json_string(integer_text(revision))) != 0)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("could not build a JSON value")));
	answer = call("kv/range", request);
	*pairs = decode_pairs(prefix, answer);
	return answer != NULL;
}

TippyEtcdTxn *
tippy_etcd_begin(const char *prefix)
{
	TippyEtcdTxn *txn = palloc(sizeof(*txn));

	txn->prefix = prefix;
	txn->conditions = tippy_json(json_array());
	txn->writes = tippy_json(json_array());
	return txn;
}

static char *
encode_key(const TippyEtcdTxn *txn, const char *key)
{
	return encode(psprintf("%s%s", txn->prefix, key));
}

/* Takes over the item.  A transaction that lacks a part must never be sent. */
static void
append(json_t *array, json_t *item)
{
	if (json_array_append_new(array, item) != 0)
		ereport(ERROR, (errcode(ERRCODE_OUT_OF_MEMORY), errmsg("could not build a JSON value")));
}

static void
add_condition(TippyEtcdTxn *txn, const char *key, const char *target, const char *field, const char *value)
{
	append(txn->conditions,
		   json_pack("{ss ss ss ss}", "key", encode_key(txn, key), "result", "EQUAL", "target", target, field, value));
}

void
tippy_etcd_if_value(TippyEtcdTxn *txn, const char *key, const char *value)
{
	add_condition(txn, key, "VALUE", "value", encode(value));
}

void
tippy_etcd_if_created(TippyEtcdTxn *txn, const char *key, int64 revision)
{
	add_condition(txn, key, "CREATE", "create_revision", integer_text(revision));
}

void
tippy_etcd_if_modified(TippyEtcdTxn *txn, const char *key, int64 revision)
{
	add_condition(txn, key, "MOD", "mod_revision", integer_text(revision));
}

void
tippy_etcd_put(TippyEtcdTxn *txn, const char *key, const json_t *value, int64 lease)
{
	append(txn->writes, json_pack("{s{ss ss ss}}", "request_put", "key", encode_key(txn, key), "value",
								  encode(tippy_json_text(value)), "lease", integer_text(lease)));
}

void
tippy_etcd_delete(TippyEtcdTxn *txn, const char *key)
{
	append(txn->writes, json_pack("{s{ss}}", "request_delete_range", "key", encode_key(txn, key)));
}

void
tippy_etcd_delete_all(TippyEtcdTxn *txn)
{
	append(txn->writes, json_pack("{sO}", "request_delete_range", prefix_range(txn->prefix)));
}

bool
tippy_etcd_commit(TippyEtcdTxn *txn)
{
	json_t *request = tippy_json(json_pack("{sO sO}", "compare", txn->conditions, "success", txn->writes));
	json_t *answer = call("kv/txn", request);

	return json_is_true(json_object_get(answer, "succeeded"));
}

int64
tippy_etcd_grant(int seconds)
{
	int64 lease = get_integer(call("lease/grant", tippy_json(json_pack("{ss}", "TTL", integer_text(seconds)))), "ID");

	if (lease == 0)
		ereport(ERROR, (errcode(ERRCODE_PROTOCOL_VIOLATION), errmsg("etcd granted no lease")));
	return lease;
}

static json_t *
lease_request(int64 lease)
{
	return tippy_json(json_pack("{ss}", "ID", integer_text(lease)));
}

bool
tippy_etcd_renew(int64 lease)
{
	return get_integer(call("lease/keepalive", lease_request(lease)), "TTL") > 0;
}

void
tippy_etcd_revoke(int64 lease)
{
	char *failure;

	tippy_http_post(method_url(preferred_endpoint(), "lease/revoke"), tippy_json_text(lease_request(lease)),
					REVOKE_TIMEOUT_MS, &failure);
}

void
tippy_etcd_watch(const char *prefix)
{
	if (tippy_http_stream_is_open() || tippy_now_ms() < next_watch)
		return;
	next_watch = tippy_now_ms() + REWATCH_INTERVAL_MS;
	tippy_http_stream_open(method_url(preferred_endpoint(), "watch"),
						   tippy_json_text(tippy_json(json_pack("{sO}", "create_request", prefix_range(prefix)))));
}

bool
tippy_etcd_watch_fired(void)
{
	return tippy_http_stream_take() != NULL;
}

static List *
apply_event(List *pairs, TippyEtcdPair *pair, bool deletes)
{
	int place = 0;

	while (place < list_length(pairs) && strcmp(((TippyEtcdPair *) list_nth(pairs, place))->key, pair->key) < 0)
		place++;
	if (place < list_length(pairs) && strcmp(((TippyEtcdPair *) list_nth(pairs, place))->key, pair->key) == 0)
		pairs = list_delete_nth_cell(pairs, place);
	return deletes ? pairs : list_insert_nth(pairs, place, pair);
}

/* A message without events says that the watch has begun or ended, so changes may have been missed. */
bool
tippy_etcd_watch_apply(const char *prefix, List **pairs, int64 *revision)
{
	char *lines = tippy_http_stream_take();
	int64 known = *revision;
	char *rest;

	for (char *line = lines != NULL ? strtok_r(lines, "\n", &rest) : NULL; line; line = strtok_r(NULL, "\n", &rest))
	{
		json_t *message = json_loads(line, 0, NULL);
		json_t *events =
			message != NULL ? json_object_get(json_object_get(tippy_json(message), "result"), "events") : NULL;

		if (json_array_size(events) == 0)
			return false;
		for (size_t i = 0; i < json_array_size(events); i++)
		{
			json_t *event = json_array_get(events, i);
			const char *type = json_string_value(json_object_get(event, "type"));
			TippyEtcdPair *pair = decode_pair(prefix, json_object_get(event, "kv"));

			if (pair->modified <= known)
				continue;
			*pairs = apply_event(*pairs, pair, type != NULL && strcmp(type, "DELETE") == 0);
			*revision = pair->modified;
		}
	}
	return true;
}

void
tippy_etcd_sleep(long timeout_ms)
{
	tippy_http_wait(timeout_ms);
}
